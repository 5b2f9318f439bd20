"""Finds the comparison that a command continues, and enters its variants there."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from launcher.comparison.checking import INCIDENTAL, CheckedVariant
from launcher.comparison.folder import Comparison, Member
from launcher.comparison.shared_code import has_edits
from launcher.job.options import OPTIONS
from launcher.job.secrets import masked
from launcher.job.spec import Job
from launcher.problems import Refusal, flag
from launcher.schedulers.base.remote import RemoteQueue
from launcher.store.run.folder import RunFolder
from launcher.store.run.mirror import Mirror, all_mirrors

_BULKY = ("left_to_script", "stated_in_config", "template_texts")


def has_saved(path: Path | None) -> bool | None:
    """Return whether the variants of this comparison save, or None if none has been started."""
    if path and (comparison := Comparison.at(str(path))):
        for run in map(comparison.run_of, comparison.members.values()):
            if run.holds_run():
                return run.read_job().job.save
    return None


def comparison_for(path: Path | None, variants: Sequence[CheckedVariant]) -> Comparison:
    first = next(one.checked for one in variants if one.checked)
    is_remote = isinstance(first.scheduler, RemoteQueue)
    if path is None:
        fresh = Path(first.job.out)
        earlier = {mirror.real.path.parent for mirror in all_mirrors()} if is_remote else fresh.parent.glob("compare-*")
        beside = [path for path in earlier if path.parent == fresh.parent and path.name.startswith("compare-")]
        path = _earlier(sorted(beside, reverse=True), variants) or fresh.with_name(f"compare-{fresh.name}")
    comparison = Comparison(path)
    if comparison.is_new and path.exists() and not (path.is_dir() and RunFolder(path).is_unused()):
        raise Refusal(f"--out {path} holds something other than a comparison. Name a new folder.")
    return Comparison(path, Mirror(path).path) if comparison.is_new and is_remote else comparison


def _earlier(paths: Sequence[Path], variants: Sequence[CheckedVariant]) -> Path | None:
    """Return a comparison of these jobs that has work left, or one of only some of them."""
    if not paths:
        return None
    now = {one.fingerprint for one in variants if one.checked}
    for path in paths:
        with contextlib.suppress(Refusal):
            comparison = Comparison(path)
            before = set(comparison.fingerprints.values())
            if not before or not before <= now or comparison.is_new:
                continue
            runs = [comparison.run_of(member) for member in comparison.members.values() if not member.refusal]
            has_work_left = comparison.document["state"] == "unfinished" or (
                comparison.document["state"] == "submitted"
                and any(run.read_status().get("state") != "completed" for run in runs)
            )
            if has_work_left or (before < now and not has_edits(comparison)):
                return path
    return None


def enter(comparison: Comparison, variants: Sequence[CheckedVariant]) -> list[Member]:
    """List the variants in the comparison, and return them as its members. Refuse if one ran with other settings."""
    members = []
    own_names = {one.variant.folder_name for one in variants}
    unnamed = [member for folder, member in comparison.members.items() if folder not in own_names]
    for one in variants:
        variant, fingerprint = one.variant, one.fingerprint
        folder = variant.folder_name
        if folder not in comparison.members and (renamed := _under_other_name(comparison, one, unnamed)):
            unnamed.remove(renamed)
            folder = renamed.folder
        member = Member(variant.name, variant.settings, folder, one.refusal)
        if one.checked and folder in comparison.members and (run := comparison.run_of(member)).holds_run():
            begun = run.read_job()
            if not one.is_run_of(comparison.fingerprints.get(folder), begun):
                changes = _changes(begun.job, one.checked.job)
                raise Refusal(
                    f"In {comparison.path}, {variant.name} ran with other settings{changes}. Give another --out."
                )
        if fingerprint:
            comparison.fingerprints[folder] = fingerprint
        comparison.members[folder] = member
        members.append(member)
    return members


def _under_other_name(comparison: Comparison, one: CheckedVariant, members: Sequence[Member]) -> Member | None:
    """Find a variant whose short name has had to grow, or that an earlier release named otherwise."""
    settings = json.loads(json.dumps(one.variant.settings))
    for member in members:
        if not (one.checked and member.settings == settings):
            continue
        run = comparison.run_of(member)
        if run.holds_run() and one.is_run_of(comparison.fingerprints.get(member.folder), run.read_job()):
            return member
    return None


def _changes(before: Job, now: Job) -> str:
    names = [name for name in OPTIONS if name not in (*INCIDENTAL, "resume", *_BULKY)]
    was, now_is = masked(asdict(before)), masked(asdict(now))
    changed = [name for name in names if getattr(before, name) != getattr(now, name)][:3]
    listed = ", ".join(f"{flag(name)} was {was[name]} and is {now_is[name]}" for name in changed)
    return f": {listed}" if listed else ""
