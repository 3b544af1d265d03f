"""All that the runtime asks of the rest of emdsl. `runtime.base.extras.service` is the door, and this its far side."""

SERVICES = {
    "open_file": "emdsl.data.files",
    "open_data": "emdsl.scale.opening",
    "with_expressions": "emdsl.expressions",
    "write_report": "emdsl.report.page",
    "plot_fit": "emdsl.report.plots",
    "plot_selection": "emdsl.report.plots",
}
