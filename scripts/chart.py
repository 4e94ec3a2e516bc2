"""Draws docs/speed.svg and docs/fidelity.svg from the tables in docs/performance.md."""

import textwrap
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
# A title for each panel, and the first cell of the row that it shows.
PANELS = {
    "H100, 16 GB dense model": "Dense, `fp8-channel`",
    "H100, 16 GB mixture of experts": "Experts, `fp8-block`",
    "Two CPU cores, 4 GB model": "`fp8-channel`",
}
BARS = {
    "llm-compressor": ("Peer", "#9aa3b2"),
    "fp8conv": ("fp8conv", "#d25a38"),
    "only moving the bytes": ("Floor", "#d5dae3"),
}
METHODS = {
    "nearest rounding": "#d5dae3",
    "llm-compressor's GPTQ": "#9aa3b2",
    "fp8conv --fit": "#d25a38",
}


def rows(*columns: str) -> dict[str, dict[str, str]]:
    """The rows of the tables that have these columns, by their first cell."""
    found: dict[str, dict[str, str]] = {}
    for table in (DOCS / "performance.md").read_text().split("\n\n"):
        head, *body = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        if set(columns) <= set(head):
            found |= {row[0]: dict(zip(head, row, strict=True)) for row in body[1:]}
    return found


def draw_speed() -> None:
    figure, panels = plt.subplots(
        1, len(PANELS), figsize=(10, 1.9), sharey=True, layout="constrained"
    )
    for panel, (title, name) in zip(panels, PANELS.items(), strict=True):
        seconds = [float(rows("Floor", "Peer")[name][column]) for column, _ in BARS.values()]
        bars = panel.barh(list(BARS), seconds, color=[colour for _, colour in BARS.values()])
        panel.bar_label(bars, [f"{value:.1f} s" for value in seconds], padding=4)
        panel.set(title=title, xlim=(0, 1.25 * max(seconds)), xticks=[], ylim=(2.5, -0.5))
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def draw_fidelity() -> None:
    formats = rows("KL of nearest", "Peer")
    figure, panels = plt.subplots(1, len(formats), figsize=(10, 2.4), layout="constrained")
    for panel, (name, row) in zip(panels, formats.items(), strict=True):
        shares = [1, float(row["Peer"].partition(",")[0]), float(row["`--fit`"])]
        divergences = [share * float(row["KL of nearest"]) for share in shares]
        bars = panel.bar(range(3), shares, color=list(METHODS.values()), label=list(METHODS))
        panel.bar_label(bars, [f"{each:.3f}".removeprefix("0") for each in divergences], fontsize=9)
        panel.set(
            xlabel=textwrap.fill(name.replace("`", ""), 14), xticks=[], yticks=[], ylim=(0, 1.35)
        )
        panel.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.supylabel("KL divergence", fontsize=10)
    figure.savefig(DOCS / "fidelity.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fp8conv", "font.size": 10}
    draw_speed()
    draw_fidelity()


if __name__ == "__main__":
    main()
