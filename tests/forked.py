"""Runs a script in a process of its own, without the seconds that it takes to import torch."""

import contextlib
import io
import multiprocessing
import os
import sys


def run_forked(script, *args, timeout=120):
    """Gives what the script prints. It must succeed, and finds torch already imported, but not pyops."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with context.Pool(1) as pool:
        return pool.apply_async(_run_here, (script, args, dict(os.environ))).get(timeout)


def _run_here(script, args, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = map(str, args)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(script, {})
        except BaseException as error:  # A pool passes on only an Exception, which pytest's failures are not.
            raise AssertionError(repr(error)) from error
    return output.getvalue()
