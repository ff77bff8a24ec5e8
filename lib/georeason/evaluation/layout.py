"""From a table that programs read to grids for people, in the papers' layouts. It needs only what the CSV file has."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from georeason.evaluation.names import MINUS, direction, label

LONG_FORM = ["variant", "task", "metric", "value", "ci_low", "ci_high", "n"]
BY_STAGE = ["stage", "sub", "obj", "mean", "ci_low", "ci_high", "n"]  # EAR's Table 2, after the model's name
COMPARED = [*LONG_FORM[2:], "difference", "difference_low", "difference_high", "validation"]  # after what differs
MAIN_METRICS = ("mean", "acc@0.5", "all", "beam")
CEILINGS = ("pass_at_n", "true_boxes")  # they use the labels, so they are never the best
MISSING, YES, NO, REPORTED = "missing", "✓", "✗", "reported_"
WIDEST = 8  # columns of figures
# EAR's ablations show a tick for each part that a row has.
TICKS: dict[str, dict[str, tuple[str, ...]]] = {
    "table3": {"SFT": ("sft", "ear"), "GRPO": ("grpo_only", "ear")},
    "table4": {
        "Tag reward": ("no_relation_reward", "ear", "count_missed"),
        "Relation reward": ("no_tag_reward", "ear", "count_missed"),
        "Missed entities count": ("count_missed",),
    },
}
Column = tuple[str, str]  # a heading that neighbours may share, which may be empty, and its own


@dataclass(frozen=True)
class Cell:
    text: str = ""
    interval: str = ""
    best: bool = False


@dataclass(frozen=True)
class Grid:
    keys: list[str]  # the headings of the columns that name a row
    columns: list[Column]
    rows: list[tuple[tuple[str, ...], list[Cell]]]
    title: str = ""  # among the parts of one table

    def in_strips(self, width: int) -> list["Grid"]:
        """Of so many columns each, to stand below each other. A strip has the rows that it has figures for."""
        strips = []
        for first in range(0, len(self.columns), width):
            rows = [(names, cells[first : first + width]) for names, cells in self.rows]
            filled = [(names, cells) for names, cells in rows if any(cell.text for cell in cells)]
            strips.append(Grid(self.keys, self.columns[first : first + width], filled, "" if first else self.title))
        return strips or [self]


def lay_out(table: pd.DataFrame, name: str = "") -> list[Grid]:
    """A table of no known shape keeps its own rows and columns."""
    ticks, has = TICKS.get(name.removesuffix("_reported")), set(table).issuperset if len(table) else lambda _: False
    if has(["run", *COMPARED]):
        return [_comparison(table)]
    if has(BY_STAGE):
        scores = _with_cells(_stages_in_long_form(table))
        return [_ticked(scores, ticks) if ticks else _by_stage(scores)]
    if has(LONG_FORM):
        scores = _with_cells(_with_models(table))
        return [_ticked(scores, ticks)] if ticks else list(_by_variant(scores))
    return [as_it_is(table, readable=True)]


def as_it_is(table: pd.DataFrame, readable: bool = False) -> Grid:
    """Its first columns of text name the rows."""

    def cell(name: str, value: Any) -> Cell:
        if pd.isna(value):
            return Cell("" if name.startswith(REPORTED) else MISSING)
        if not pd.api.types.is_number(value) or pd.api.types.is_bool(value):
            return Cell(label(str(value)) if readable and name not in ("backbone", "model") else str(value))
        return Cell(f"{value:,.0f}" if pd.api.types.is_integer(value) else f"{value:.2f}")

    names, texts = list(map(str, table)), [not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]
    keys = [*texts, False].index(False)
    columns = [
        ("Reported" if name.startswith(REPORTED) else "", label(name.removeprefix(REPORTED)))
        if readable
        else ("", name)
        for name in names
    ]
    rows = [list(map(cell, names, row)) for row in table.astype(object).to_numpy()]
    named = [(tuple(cell.text for cell in row[:keys]), row[keys:]) for row in rows]
    return Grid([name for _, name in columns[:keys]], columns[keys:], named)


def main_metric(metrics: Iterable[str]) -> str:
    metrics = list(metrics)
    return next((name for name in MAIN_METRICS if name in metrics), metrics[0])


def run_names(table: pd.DataFrame) -> pd.DataFrame:
    """The columns that name each run of a comparison: what differs, after the folder's name if that says more."""
    differing = table.drop(columns=COMPARED).fillna("").drop_duplicates().set_index("run", drop=False)
    stages = differing["run"].str.replace(r".*/|-.*", "", regex=True)
    told_apart = len(differing.columns) > 1 and not differing.drop(columns="run").duplicated().any()
    return differing.drop(columns="run") if told_apart and stages.nunique() == 1 else differing


def _comparison(table: pd.DataFrame) -> Grid:
    names, main = run_names(table), main_metric(table["metric"])
    scores = table.rename(columns={"run": "variant"})[["variant", *COMPARED]].assign(task="", model="", source="")
    last = scores[scores["metric"] == main]
    chosen_by = last.assign(metric="validation", value=last["validation"], ci_low=None).dropna(subset="value")
    entries = [
        (tuple(names.loc[row.variant]), ("", label(row.metric)), row.cell)
        for row in _with_cells(pd.concat([chosen_by, scores], ignore_index=True)).itertuples()
    ]
    for row in last.iloc[1:].itertuples():
        gain = _cell(row.difference, row.difference_low, row.difference_high, signed=True)
        gain = Cell("other test set") if gain.text == MISSING else gain
        entries.append((tuple(names.loc[row.variant]), ("", f"{label(main)} vs first row"), gain))
    order = {tuple(row): place for place, row in enumerate(names.to_numpy())}
    grid = _grid(["Run" if name == "run" else name for name in names], entries)
    return Grid(grid.keys, grid.columns, sorted(grid.rows, key=lambda row: order[row[0]]))


def _by_stage(scores: pd.DataFrame) -> Grid:
    """EAR's Table 2: a row for each model, and the three metrics under each stage."""
    keys = ["model", *_varying(scores, "source")]
    entries = ((_named(row, keys), (label(row.variant), label(row.metric)), row.cell) for row in scores.itertuples())
    return _grid(list(map(label, keys)), entries)


def _ticked(scores: pd.DataFrame, ticks: dict[str, tuple[str, ...]]) -> Grid:
    keys = ["model", *_varying(scores, "source")] if scores["model"].any() else []
    entries = (
        (
            (*_named(row, keys), *(YES if row.variant in having else NO for having in ticks.values())),
            ("", label(row.metric)),
            row.cell,
        )
        for row in scores.itertuples()
    )
    return _grid([*map(label, keys), *ticks], entries)


def _by_variant(scores: pd.DataFrame) -> Iterator[Grid]:
    """A row for each variant, with the paired differences apart. GeoSolver's tasks, which have a mean, go across."""
    across = scores["task"].nunique() > 1 and "all" in set(scores["task"])
    for paired, part in scores.groupby(scores["variant"].str.contains(MINUS)):
        title = "Paired differences" if paired and len(part) < len(scores) else ""
        keys = [*_varying(scores, "model"), "variant"]
        if across:
            yield from _by_task(part, keys, title)
        elif part["metric"].str.contains("=").all():  # a breakdown, which has many more metrics than variants
            rows = [*keys[:-1], "metric"]
            entries = ((_named(row, rows), ("", label(row.variant)), row.cell) for row in part.itertuples())
            yield _grid([*map(label, rows[:-1]), "Examples"], entries, title)
        else:
            keys += _varying(scores, "task")
            entries = ((_named(row, keys), ("", label(row.metric)), row.cell) for row in part.itertuples())
            yield _grid([label(key) if scores["ci_low"].notna().any() else "" for key in keys], entries, title)


def _by_task(scores: pd.DataFrame, keys: Sequence[str], title: str) -> Iterator[Grid]:
    """If there are too many columns, the scores come first, and then each other metric."""
    columns, parts = scores[["task", "metric"]].drop_duplicates(), [(title, scores)]
    if len(columns) > WIDEST:
        first = set(map(tuple, columns.drop_duplicates("task").to_numpy()))
        leading = pd.Series(zip(scores["task"], scores["metric"], strict=True), scores.index).isin(first)
        others = pd.concat([scores[:0], *(rows for _, rows in scores[~leading].groupby("metric", sort=False))])
        parts = [(title, scores[leading]), (title or "Costs and other figures", others)]
    for heading, part in parts:
        entries = [(_named(row, keys), (label(row.task), label(row.metric)), row.cell) for row in part.itertuples()]
        yield from _grid(list(map(label, keys)), entries, heading).in_strips(WIDEST) if entries else ()


def _grid(keys: list[str], entries: Iterable[tuple[tuple[str, ...], Column, Cell]], title: str = "") -> Grid:
    """Rows and columns stand in the order in which they first come."""
    cells = {(row, column): cell for row, column, cell in entries}
    rows, columns = (list[Any](dict.fromkeys(place[side] for place in cells)) for side in (0, 1))
    return Grid(keys, columns, [(row, [cells.get((row, column), Cell()) for column in columns]) for row in rows], title)


def _named(row: Any, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(row.model if key == "model" else label(getattr(row, key)) for key in keys)


def _varying(scores: pd.DataFrame, *keys: str) -> list[str]:
    return [key for key in keys if scores[key].nunique() > 1]


def _with_models(table: pd.DataFrame) -> pd.DataFrame:
    """EAR's variants end in /BACKBONE if there are several. A further column counts as a variant's last metric."""
    table = table.astype({"variant": str, "task": str, "metric": str})
    last = table.drop_duplicates(["variant", "task"], keep="last")
    further = (name for name in table.select_dtypes("number") if name not in LONG_FORM)
    added = (last.assign(metric=name, value=last[name], ci_low=None).dropna(subset="value") for name in further)
    table = pd.concat([table, *added], ignore_index=True).assign(model="", source="")
    if (table["task"] == "multi_entity").all():
        table[["variant", "model"]] = table["variant"].str.partition("/")[[0, 2]].to_numpy()
    return table


def _stages_in_long_form(table: pd.DataFrame) -> pd.DataFrame:
    """Reported figures are columns such as reported_mean, or reported_mean_MODEL for another model than the row's."""
    rows = []
    for row in table.to_dict("records"):
        model, place = str(row.get("model", row.get("backbone", ""))), {"variant": row["stage"], "task": ""}
        for metric in BY_STAGE[1:4]:
            interval = {name: row[name] if metric == "mean" else None for name in ("ci_low", "ci_high")}
            rows.append(place | interval | {"model": model, "source": "ours", "metric": metric, "value": row[metric]})
        for name in (name for name in table if name.startswith(REPORTED) and pd.notna(row[name])):
            metric, _, other = name.removeprefix(REPORTED).partition("_")
            rows.append(place | {"model": other or model, "source": "reported", "metric": metric, "value": row[name]})
    scores = pd.DataFrame(rows).drop_duplicates(["model", "source", "variant", "metric"])
    ours = list(scores[scores["source"] == "ours"]["model"].unique())
    models = list(dict.fromkeys([*ours, *scores["model"]]))
    return scores.assign(place=scores["model"].map(models.index)).sort_values(["place", "source"], kind="stable")


def _with_cells(scores: pd.DataFrame) -> pd.DataFrame:
    """The best is among the variants of one model, by the figures as they are shown. If all are equal, none is."""
    scores = scores.astype(dict.fromkeys(("value", "ci_low", "ci_high"), float)).round(2)
    sign, paired = scores["metric"].map(direction), scores["variant"].str.contains(MINUS)
    merit = (scores["value"] * sign).where((sign != 0) & ~paired & ~scores["variant"].str.startswith(CEILINGS))
    rivals = merit.groupby([scores[key] for key in ("model", "source", "task", "metric")])
    best = (merit == rivals.transform("max")) & (rivals.transform("nunique") > 1)
    whole = (scores["ci_low"].isna() & (scores["value"] % 1 == 0)).groupby(scores["metric"]).transform("all")
    shown = scores["value"], scores["ci_low"], scores["ci_high"], paired & (sign != 0), best, whole & (sign == 0)
    return scores.assign(cell=list(map(_cell, *shown)))


def _cell(value: float, low: float, high: float, signed: bool, best: bool = False, whole: bool = False) -> Cell:
    """Two decimals, as the papers have."""
    if pd.isna(value):
        return Cell(MISSING)
    forms = ("+z.2f", "+z.2f") if signed else (",.0f", ",.0f") if whole or abs(value) > 100 else (".2f", ".1f")
    return Cell(f"{value:{forms[0]}}", "" if pd.isna(low) else f"[{low:{forms[1]}}, {high:{forms[1]}}]", best)
