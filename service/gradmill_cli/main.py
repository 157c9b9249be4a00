"""The commands' arguments. `gradmill X` imports the module X, and calls its function X."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gradmill_protocol.wire.errors import Failure, GradmillError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(build_parser().parse_args(arguments))
    command = options.pop("command")
    # torch reads this when it is imported. Otherwise it hands some CUDA operators, such as outer
    # products, to Triton, which fails where there is no C compiler, as in our images.
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    # An idle helper thread would otherwise spin, on a core that the caller's training needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # numpy's matrices are small here, and its threads spin too.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        getattr(import_module(f"gradmill_cli.{command}"), command)(**options)
        sys.stdout.flush()
    except Failure as failure:
        return _fail(str(failure))
    except GradmillError as error:
        return _fail(f"{error.detail} [{error.code}]")
    except ModuleNotFoundError as error:
        purpose, extra = _needed_extra(command, options)
        return _fail(
            f"{purpose} needs {error.name}, which is not installed. "
            f"In a checkout of Gradmill, run: pip install '.[{extra}]'"
        )
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _fail(message: str) -> int:
    print(f"gradmill: {message}", file=sys.stderr)
    return 1


def _needed_extra(command: str, options: dict[str, Any]) -> tuple[str, str]:
    """What a missing module was needed for, and the extra that brings it."""
    if options.get("plot"):
        return "--plot", "plot"
    if command == "serve" and not os.environ.get("GRADMILL_REDIS_URL"):
        return "Without GRADMILL_REDIS_URL, `gradmill serve`", "server"
    return f"`gradmill {command}`", "worker" if command in ("worker", "check") else "service"


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError("expected a number from 0 to 65535")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradmill",
        description="Gradients of expected reward, with error bars, as a service.",
        epilog="Other settings are GRADMILL_ environment variables: see docs/deployment.md.",
    )
    parser.add_argument("--version", action="version", version=f"gradmill {version('gradmill')}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    serve = command("serve", "Run the API, and a worker unless GRADMILL_REDIS_URL is set.")
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help="default: 127.0.0.1; any but loopback needs GRADMILL_API_KEYS",
    )
    serve.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 picks a free one")

    worker = command("worker", "Run one worker of the pool at GRADMILL_REDIS_URL.")
    check = command("check", "Test this machine's device against exact gradients.")
    for local in (worker, check):
        choices = "cpu, cuda, cuda:1, or auto (default): a GPU if usable"
        local.add_argument("--device", dest="device_name", metavar="DEVICE", help=choices)

    estimate = command("estimate", "Send a request file and print the reply.")
    compare = command("compare", "Rank the estimators that suit a request file.")
    for client in (estimate, compare):
        client.add_argument("file", metavar="FILE", help="JSON, *.msgpack, or - for standard input")
    compare.add_argument(
        "--plot", type=Path, metavar="OUT.png", help="also draw error against evaluations"
    )
    compare.add_argument(
        "--black-box", action="store_true", help="rehearse on a table as if it were a callback"
    )
    compare.add_argument("--resume", metavar="JOB", help="go on with a comparison that stopped")

    run = command("run", "List training runs, or show or export one.")
    study = command("study", "List studies, or show, fill, export or draw one.")
    for named in (run, study):
        named.add_argument("name", metavar="NAME", nargs="?", help="default: list them all")
        named.add_argument(
            "--export", metavar="OUT.csv", help="write its rows: *.csv, *.tsv, *.json, or - for CSV"
        )
    study.add_argument(
        "--import", dest="source", metavar="IN.csv", help="add rows, in a form that --export writes"
    )
    study.add_argument(
        "--plot", type=Path, metavar="OUT.png", help="draw its progress and each variable's effect"
    )
    study.add_argument(
        "--hand-over",
        action="store_true",
        help="on the server: give GRADMILL_OLD_API_KEY's studies and runs to GRADMILL_API_KEY",
    )
    for client in (estimate, compare, run, study):
        client.add_argument("--url", help="default: GRADMILL_URL, or http://127.0.0.1:8000")
    for client in (compare, run, study):
        client.add_argument("--json", action="store_true", help="print JSON in place of text")
    return parser
