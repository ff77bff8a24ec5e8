"""Grids as text for a terminal, Markdown, LaTeX and HTML. Names stay text in each."""

import re
from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import groupby

import pandas as pd

from georeason.evaluation.layout import MISSING, NO, YES, Cell, Grid
from georeason.support.batching import batches

LATEX_ROWS = 20  # with their intervals, so many fit on a page
LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line's end, these would be read as its options
    "]": "{]}",
    "*": "{*}",
    YES: r"\checkmark{}",
    NO: r"$\times$",
}


def legend(grids: Sequence[Grid]) -> str:
    cells = [cell for grid in grids for _, row in grid.rows for cell in row]
    notes = {"Brackets hold 95% intervals.": any(cell.interval for cell in cells)}
    models = any(len({names[0] for names, _ in grid.rows}) > 1 for grid in grids if grid.keys[:1] == ["Model"])
    notes[f"The best{' for each model' if models else ''} is in bold."] = any(cell.best for cell in cells)
    return " ".join(note for note, applies in notes.items() if applies)


def as_text(grids: Sequence[Grid]) -> str:
    """Headings and intervals take a second line, so that it fits a terminal."""
    return "\n\n".join(_pipes(grids, str, "\n", lambda cell: f"{cell.text}\n{cell.interval}".strip()))


def as_markdown(grids: Sequence[Grid]) -> str:
    def written(cell: Cell) -> str:
        return f"{'**{}**' if cell.best else '{}'} {cell.interval}".format(markdown_text(cell.text)).strip()

    return "\n\n".join([*_pipes(grids, markdown_text, ": ", written), legend(grids)]).strip()


def markdown_text(value: str) -> str:
    return re.sub(r"([\\`*|<>\[\]$&~#]|\b_|_\b)", r"\\\1", " ".join(value.split()))


def _pipes(grids: Sequence[Grid], text: Callable[[str], str], joint: str, cell: Callable[[Cell], str]) -> Iterator[str]:
    for grid in grids:
        if grid.title:
            yield f"{grid.title}:"
        headings = [*map(text, grid.keys), *(joint.join(map(text, filter(None, column))) for column in grid.columns)]
        table = pd.DataFrame([[*map(text, names), *map(cell, row)] for names, row in grid.rows], columns=headings)
        sides = ["left"] * len(grid.keys) + ["right"] * len(grid.columns)
        yield table.to_markdown(index=False, **{"disable_numparse": True, "colalign": sides} if grid.rows else {})


def as_latex(grids: Sequence[Grid], caption: str, name: str) -> str:
    """A float for each page of each grid, labelled tab:NAME, tab:NAME-2 and so on. One that is too wide shrinks."""
    caption = re.sub(r"^Table \d+[:,] (.)", lambda found: found[1].upper(), caption)  # LaTeX numbers it
    lines = [r"% Needs \usepackage{amssymb,booktabs,graphicx}"]
    pages = [(grid, rows) for grid in grids for rows in list(batches(grid.rows, LATEX_ROWS)) or [[]]]
    for number, (grid, rows) in enumerate(pages, 1):
        words = " ".join(filter(None, [grid.title and f"{grid.title}.", caption, legend([grid])]))
        lines += [
            r"\begin{table}[htbp]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{latex_text(words)}}}",
            rf"\label{{tab:{re.sub(r'[^A-Za-z0-9_.-]', '-', name)}{f'-{number}' if number > 1 else ''}}}",
            r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *_tabular(Grid(grid.keys, grid.columns, list(rows))),
            r"}",
            r"\end{table}",
        ]
    return "\n".join([*lines, ""])


def latex_text(value: str) -> str:
    """A character that pdflatex has no font for would stop it, and so becomes a question mark."""
    known = re.sub(rf"[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ{YES}{NO}]", "?", " ".join(value.split()))
    return known.translate(str.maketrans(LATEX))


def _tabular(grid: Grid) -> Iterator[str]:
    def line(names: Sequence[str], cells: Sequence[str]) -> str:
        return " & ".join([*names, *cells]) + r" \\"

    def figure(text: str) -> str:
        return "--" if text == MISSING else re.sub(r"(?<!\w)-(?=\d)", "$-$", latex_text(text))

    ticks = [all(names[place] in (YES, NO) for names, _ in grid.rows) for place in range(len(grid.keys))]
    yield rf"\begin{{tabular}}{{{''.join('c' if tick else 'l' for tick in ticks)}{'c' * len(grid.columns)}}}"
    yield r"\toprule"
    blank, rules, first = [""] * len(grid.keys), [], len(grid.keys) + 1
    if spans := _spans(grid):
        yield line(blank, [rf"\multicolumn{{{width}}}{{c}}{{{latex_text(heading)}}}" for heading, width in spans])
        for heading, width in spans:
            rules += [rf"\cmidrule(lr){{{first}-{first + width - 1}}}"] if heading else []
            first += width
        yield "".join(rules)
    yield line(list(map(latex_text, grid.keys)), [latex_text(name) for _, name in grid.columns])
    for opens, names, cells in _grouped(grid):
        if opens:
            yield r"\midrule"
        values = [rf"\textbf{{{figure(cell.text)}}}" if cell.best else figure(cell.text) for cell in cells]
        yield line(list(map(latex_text, names)), values) + ("[-2pt]" if any(cell.interval for cell in cells) else "")
        if any(cell.interval for cell in cells):
            yield line(blank, [cell.interval and rf"{{\scriptsize {figure(cell.interval)}}}" for cell in cells])
    yield r"\bottomrule"
    yield r"\end{tabular}%"


def as_html(grids: Sequence[Grid]) -> str:
    """The classes keep a notebook from reading a name as a formula."""
    parts = []
    for grid in grids:
        parts += [f"<p>{escape(grid.title)}</p>"] if grid.title else []
        parts.append('<div class="scroll tex2jax_ignore mathjax_ignore" tabindex="0"><table><thead>')
        if spans := _spans(grid):
            above = (f'<th colspan="{width}" style="text-align:center">{escape(name)}</th>' for name, width in spans)
            parts.append(f"<tr>{_headings('col', [''] * len(grid.keys))}{''.join(above)}</tr>")
        below = "".join(f"<th>{escape(name)}</th>" for _, name in grid.columns)
        parts.append(f"<tr>{_headings('col', grid.keys)}{below}</tr></thead><tbody>")
        for _, names, cells in _grouped(grid):
            parts.append(f"<tr>{_headings('row', names)}{''.join(map(_html_cell, cells))}</tr>")
        parts.append("</tbody></table></div>")
    return "\n".join(parts)


def _headings(scope: str, names: Sequence[str]) -> str:
    return "".join(f'<th scope="{scope}" style="text-align:left">{escape(name)}</th>' for name in names)


def _html_cell(cell: Cell) -> str:
    text = f"<b>{escape(cell.text)}</b>" if cell.best else escape(cell.text)
    return f"<td>{text}<br><small>{cell.interval}</small></td>" if cell.interval else f"<td>{text}</td>"


def _spans(grid: Grid) -> list[tuple[str, int]]:
    """The upper headings with their widths, if there are any."""
    headings = [heading for heading, _ in grid.columns]
    return [(heading, len(list(same))) for heading, same in groupby(headings)] if any(headings) else []


def _grouped(grid: Grid) -> Iterator[tuple[bool, tuple[str, ...], list[Cell]]]:
    """Rows that begin with one name give it once. Each row comes with whether it opens such a group, or the grid."""
    firsts = [names[:1] for names, _ in grid.rows]
    groups = len(grid.keys) > 1 and len(set(firsts)) < len(firsts) and firsts[0] not in ((YES,), (NO,))
    for place, (names, cells) in enumerate(grid.rows):
        repeats = groups and place > 0 and firsts[place] == firsts[place - 1]
        yield place == 0 or (groups and not repeats), ("", *names[1:]) if repeats else names, cells
