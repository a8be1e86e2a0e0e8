"""Colours, figures and labels that all plots use."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from typing import TYPE_CHECKING, Any

from rejelly_nb.core.budget.usage import usd_to_nano
from rejelly_nb.core.values.wording import format_usd
from rejelly_nb.errors import MissingExtraError
from rejelly_nb.render.format import one_line, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999")
QUIET = "#777777"
_DPI = 160


def plotting(module: str) -> Any:
    """Import one of matplotlib's modules, or say how to install it."""
    if not find_spec("matplotlib"):
        raise MissingExtraError("Plotting", "plot")
    return import_module(f"matplotlib.{module}")


def new_figure(width: float, height: float) -> "Figure":
    """A figure that pyplot doesn't hold, so a notebook shows it once, as the cell's result."""
    figure: Figure = plotting("figure").Figure((width, height))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.08, wspace=0.04)
    # A kernel can't display a figure until pyplot has drawn one, so we supply the PNG.
    figure._repr_png_ = partial(_retina, figure)  # type: ignore[attr-defined]
    return figure


def png_of(figure: "Figure", transparent: bool = False) -> bytes:
    figure.savefig(buffer := BytesIO(), format="png", dpi=_DPI, transparent=transparent)
    return buffer.getvalue()


def _retina(figure: "Figure") -> tuple[bytes, dict[str, int]]:
    return png_of(figure), {"width": round(figure.get_figwidth() * figure.dpi)}


def tidy(axes: "Axes", title: str, grid: str) -> None:
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#BBBBBB")
    axes.tick_params(which="both", color="#BBBBBB", labelsize=9)
    axes.grid(axis=grid, color=QUIET, alpha=0.18)  # type: ignore[arg-type]
    axes.set_axisbelow(True)


def footnote(figure: "Figure", text: str) -> None:
    figure.supxlabel(label(text, 140), x=0.01, ha="left", fontsize=8.5, color=QUIET)


def dollars(usd: float) -> str:
    return format_usd(usd_to_nano(max(usd, 0)))


def dollar_tick(usd: float, _: object = None) -> str:
    return label(dollars(usd))


def label(text: str, length: int = 36) -> str:
    """Text that matplotlib won't read as a formula."""
    return printable(one_line(text, length)).replace("$", r"\$")
