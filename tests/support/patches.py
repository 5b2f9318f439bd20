"""Runs the code that a test has each rank run first, so that a rename in the product cannot disarm it."""

import ast
import os
import traceback

# Unlike 1, no test that expects a failure takes it for the one that it meant.
BROKEN_PATCH = 97


def apply(code):
    """Like `exec`, but a top-level assignment may only replace an attribute that is there."""
    names = {}
    try:
        for statement in ast.parse(code).body:
            for attribute in _assigned_attributes(statement):
                eval(ast.unparse(attribute), names)
            exec(ast.unparse(statement), names)
    except Exception:
        traceback.print_exc()
        os._exit(BROKEN_PATCH)


def _assigned_attributes(statement):
    if not isinstance(statement, ast.Assign):
        return []
    return [node for node in ast.walk(statement) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
