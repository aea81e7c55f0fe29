"""A model's outputs answer to changes that its inputs' features miss (arXiv 1810.11953)."""

from layerwatch_server._alerting.detectors.input_shift import InputShift, ShiftSettings
from layerwatch_server._alerting.finding import Plot


class OutputShift(InputShift):
    """The outputs of a served model have changed, and stay changed."""

    name = "output_shift"
    plot = Plot("output")
    defaults = ShiftSettings()
    caused_by = (*InputShift.caused_by, "input_shift")
    modes = ("serve",)
    kind = "output"

    def advice(self, usual: str) -> str:
        return "Check what the requests hold, and whether the weights or the mode have changed."
