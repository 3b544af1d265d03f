"""All that the runtime asks of the rest of emdsl. `runtime.base.extras.service` is the door, and this its far side."""

from emdsl.runtime.base.faults import InputError

SERVICES = {
    "open_file": "emdsl.data.files",
    "open_data": "emdsl.scale.opening",
    "with_expressions": "emdsl.expressions",
    "write_report": "emdsl.report.page",
    "plot_fit": "emdsl.report.plots",
    "plot_selection": "emdsl.report.plots",
}


def require_own_runtime(given: object) -> None:
    """A fitter of another version may call a service directly, with objects of its own classes."""
    if not type(given).__module__.startswith("emdsl."):
        raise InputError("this fitter is from another version of emdsl; compile it again, or load it with emdsl.load")
