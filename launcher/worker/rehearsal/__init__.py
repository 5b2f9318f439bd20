"""Takes a job through its set-up, two steps, an evaluation and a save on the pretend GPU, and writes down the result.

Like `worker/scripts/`, these modules run in a script's interpreter, and so import relatively.
"""
