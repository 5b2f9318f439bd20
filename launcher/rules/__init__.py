"""Holds the rules that a job must keep on any machine, and the resolver that applies them and tries their fixes."""
