"""This step of `cudagraph-sharing` comes early, because torch imports the trees only inside `cudagraphify`."""

from typing import Any

from autopatch.core.edits import Edits, later


def apply(compile_fx: Any, edits: Edits) -> None:
    edits.wrap(compile_fx, "cudagraphify", later("cudagraphs.cudagraph_sharing", "outlast_threads"), "model")
