"""Provides the default corpus, which is real English that every CPython ships."""


def builtin_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
