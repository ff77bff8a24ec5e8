"""Step 4 by mouse: accept, correct, draw or reject."""

import io
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
from jupyter_bbox_widget import BBoxWidget

from georeason.boxes import intersection, is_valid
from georeason.data.images import open_image
from georeason.data.labels import Label
from georeason.errors import InputError
from georeason.production.candidates import Candidate
from georeason.production.reviews import PASSES, Decision, Reviews

SHOWN_SIDE = 1024
SUBJECT, OBJECT = "subject", "object"
COLOURS = {SUBJECT: "#ff2d95", OBJECT: "#12a845"}


class Reviewer(widgets.VBox):
    """Opens at the first candidate that this pass has not decided."""

    def __init__(self, candidates: Sequence[Candidate], reviews: Reviews, number: int = 1) -> None:
        if number not in PASSES:
            raise InputError(f"There is no review pass {number}. Choose 1 or 2.")
        self.reviews, self.number, self.queue = reviews, number, list(reviews.queue(candidates, number))
        self.decided = {at for at, candidate in enumerate(self.queue) if reviews.decision(candidate, number)}
        self.status, self.query = widgets.Label(), widgets.Text(layout={"width": "98%"})
        self.canvas = BBoxWidget(hide_buttons=True)
        self.canvas.layout.max_width = "640px"
        actions = {
            "Back": lambda _: self.show(max(0, self.at - 1)),
            "Skip": lambda _: self.show(min(len(self.queue), self.at + 1)),
            "Reject": lambda _: self.decide(accepted=False),
            "Accept": lambda _: self.decide(accepted=True),
        }
        self.buttons = {name: widgets.Button(description=name) for name in actions}
        for name, action in actions.items():
            self.buttons[name].on_click(action)
        super().__init__([self.status, self.query, widgets.HBox(list(self.buttons.values())), self.canvas])
        self.show(self._next_open(0))

    def show(self, at: int) -> None:
        self.at, ended = at, at == len(self.queue)
        progress = f"Pass {self.number}: {len(self.decided)} of {len(self.queue)} decided."
        for widget in (self.query, self.canvas):
            widget.layout.display = "none" if ended else None
        for name in ("Skip", "Reject", "Accept"):
            self.buttons[name].disabled = ended
        if ended:
            self.status.value = f"{progress} This is the end of the queue."
            return
        original = self.queue[at]
        own = self.reviews.decision(original, self.number)
        candidate = (
            self.reviews.after(original, self.number) or self.reviews.after(original, self.number - 1) or original
        )
        state = (
            ("accepted" if own.accepted else "rejected") if own else f"object boxes: {candidate.origin or 'missing'}"
        )
        self.status.value = f"{progress} Showing {original.example.id} ({original.example.split}; {state})."
        self.query.value = candidate.example.query

        image, encoded = open_image(original.example.image), io.BytesIO()
        self.size, self.zoom = image.size, SHOWN_SIDE / max(image.size)
        image.resize((max(1, round(image.width * self.zoom)), max(1, round(image.height * self.zoom)))).save(
            encoded, "JPEG"
        )
        labels = [Label(SUBJECT, candidate.subject), *candidate.objects]
        self.canvas.image_bytes = encoded.getvalue()
        phrases = [link.phrase for link in candidate.parse.links]
        # A new box gets the first class, whatever `label` is set to.
        names = list(dict.fromkeys([*candidate.unboxed, *phrases, *(x.category for x in candidate.objects), OBJECT]))
        self.canvas.colors = [*[COLOURS[OBJECT]] * len(names), COLOURS[SUBJECT]]
        self.canvas.classes = [*names, SUBJECT]
        self.canvas.selected_index, self.canvas.bboxes = -1, [self._drawn(label) for label in labels]

    def decide(self, accepted: bool) -> None:
        labels = [label for drawn in self.canvas.bboxes if is_valid((label := self._label(drawn)).box)]
        subjects = [label.box for label in labels if label.category == SUBJECT]
        objects = tuple(label for label in labels if label.category != SUBJECT)
        if accepted and (len(subjects) != 1 or not objects or not self.query.value.strip()):
            self.status.value = "To accept, there must be an expression, one subject box and at least one object box."
            return
        candidate = self.queue[self.at]
        answer = {"query": self.query.value.strip(), "subject": (*subjects, candidate.subject)[0], "objects": objects}
        self.reviews.record(candidate, self.number, Decision(id=candidate.example.id, accepted=accepted, **answer))
        self.decided.add(self.at)
        self.show(self._next_open(self.at))

    def _next_open(self, first: int) -> int:
        return next((at for at in range(first, len(self.queue)) if at not in self.decided), len(self.queue))

    def _drawn(self, label: Label) -> dict[str, Any]:
        x1, y1, x2, y2 = (value * self.zoom for value in label.box)
        return {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "label": label.category}

    def _label(self, drawn: dict[str, Any]) -> Label:
        corners = drawn["x"], drawn["y"], drawn["x"] + drawn["width"], drawn["y"] + drawn["height"]
        x1, y1, x2, y2 = (round(value / self.zoom, 2) for value in corners)
        return Label(drawn["label"] or OBJECT, intersection((x1, y1, x2, y2), (0, 0, *self.size)))
