"""The checkout's process, where ``hyper_parallel`` is the checkout and the verifier has another name."""

import os
import signal
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from ..checks.job import Progress
from ..checks.options import Options
from ..files.record import recording
from ..hosts.upstream.loading import Checkout
from ..hosts.upstream.tree import PACKAGE
from ..loading.loader import Given
from ..results import Report
from ..results.errors import UsageError, one_line
from .checkout import ALIAS, Renaming
from .stages import run_pipeline


def serve(descriptor: int) -> None:
    channel = Connection(descriptor)
    request = channel.recv_bytes()
    threading.Thread(target=_end_with_parent, args=[descriptor], daemon=True).start()
    tree, pickled_targets, options = Renaming(request, PACKAGE, ALIAS).load()
    try:
        with recording() as record:
            # A file that is added to these counts too, though nothing has read it.
            folders = [tree.package, *map(Path, filter(None, [os.environ.get("HYPER_PARALLEL_OPS_YAML_DIR")]))]
            record.include_whole(folders, beside=tree.root)
            checkout = Checkout(tree)
            channel.send(("layouts: the checkout is loaded", 0))
            given = Renaming(pickled_targets, PACKAGE, ALIAS).load()
            report = check_loaded(checkout, given, options, lambda *step: channel.send(step))
            record.complete(report)
        channel.send(report)
    except UsageError as error:
        channel.send(error)
    except ImportError as error:  # the verifier needs a part of the layer that this checkout has moved
        channel.send(UsageError(f"the checkout at {tree.root} cannot be imported: {one_line(error)}"))
    except Exception:
        channel.send(RuntimeError(traceback.format_exc()))
    os._exit(0)  # without waiting for a thread or an exit handler of the checkout's


def check_loaded(checkout: Checkout, given: Given, options: Options, progress: Progress | None = None) -> Report:
    from ..loading.checkout import CheckoutLoader  # it imports the layer, which had to be loaded first

    def make_loader(report: Report) -> CheckoutLoader:
        return CheckoutLoader(report, options.operator, checkout, options.timeout, bool(options.cases))

    return run_pipeline(given, options, progress, make_loader)


def _end_with_parent(descriptor: int) -> None:
    try:
        os.read(descriptor, 1)
    finally:
        os.killpg(0, signal.SIGKILL)  # this process leads a group, which holds only its own workers
