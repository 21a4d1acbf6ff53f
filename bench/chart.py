"""Puts the step's table into the docs, with a chart of it."""

import re
from pathlib import Path

PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, COLUMNS = 400, 110, 220, 18, 2


def panel(title: str, times: dict[str, float]) -> str:
    """Each has its own scale, since the models differ a hundredfold."""
    parts = [f'<text y="14" font-weight="bold">{title}</text>']
    for row, (label, time) in enumerate(times.items(), 1):
        top, width = row * ROW_HEIGHT + 4, max(BAR_WIDTH * time / max(times.values()), 1)
        rounded = float(f"{time:.3g}")
        colour = "#0b62c4" if row == 1 else "#a9b1ba"
        parts += [
            f'<text y="{top + 11}">{label}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.1f}" height="13" fill="{colour}"/>',
            f'<text x="{LABEL_WIDTH + width + 4:.1f}" y="{top + 11}">{rounded:g} ms</text>',
        ]
    return "".join(parts)


def publish(
    docs: Path, table: str, rows: dict[str, dict[str, float]], labels: dict[str, str]
) -> None:
    height = (len(labels) + 2) * ROW_HEIGHT
    size = f'width="{COLUMNS * PANEL_WIDTH}" height="{-(-len(rows) // COLUMNS) * height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
    ]
    for index, (title, measured) in enumerate(rows.items()):
        times = {label: measured[name] for name, label in labels.items() if name in measured}
        corner = f"{index % COLUMNS * PANEL_WIDTH + 8},{index // COLUMNS * height + 4}"
        lines.append(f'<g transform="translate({corner})">{panel(title, times)}</g>')
    (docs / "step.svg").write_text("\n".join([*lines, "</svg>\n"]))
    page = docs / "performance.md"
    text = re.sub(
        r"^\| model \| optimizer \|.*\n(\|.*\n)+",
        table + "\n",
        page.read_text(),
        count=1,
        flags=re.MULTILINE,
    )
    page.write_text(text)
