"""Draws serving.py's figures, merged by model, as an SVG.

python benchmarks/chart.py docs/performance.json > docs/performance.svg
"""

import json
import sys
from html import escape
from pathlib import Path

COLOURS = {"spurdog": "#1f77b4", "OpenVINO": "#e08a1e", "llama.cpp": "#8a8f98"}
LABELS, PANEL, BAR, ROW, TOP = 200, 290, 13, 54, 58


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(words)}</text>'


def main(path: str) -> None:
    models = json.loads(Path(path).read_text())
    works = [work for work in next(iter(models.values())) if not work.startswith("The same")]
    width, height = LABELS + PANEL * len(models), TOP + ROW * len(works)
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>', text(8, 18, "Tokens a second")]
    for number, (name, colour) in enumerate(COLOURS.items()):
        x = LABELS + 100 * number
        parts += [f'<rect x="{x}" y="8" width="12" height="12" fill="{colour}"/>', text(x + 17, 18, name)]
    parts += [text(8, TOP + ROW * row + 24, work) for row, work in enumerate(works)]
    for column, (model, figures) in enumerate(models.items()):
        x = LABELS + PANEL * column
        parts.append(text(x, TOP - 12, model, 'font-weight="bold"'))
        for row, work in enumerate(works):
            for number, (name, colour) in enumerate(COLOURS.items()):
                y, value = TOP + ROW * row + (BAR + 1) * number, figures[work][name]
                length = (PANEL - 60) * value / max(figures[work].values())
                parts.append(f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR}" fill="{colour}"/>')
                parts.append(
                    text(x + length + 4, y + 11, f"{value:,.0f}" if value >= 100 else f"{value:.1f}")
                )
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" {style}>')
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
