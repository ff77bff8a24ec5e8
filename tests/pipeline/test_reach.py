"""What counts as an edit to a user's reward or to the library, and what does not."""

import ast
import importlib
import inspect
import json
import linecache
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import georeason
from georeason.engine.logprobs import token_logprobs
from georeason.rewards import EarWeights, ear, ear_reward_functions
from georeason.runs.reach import reach

FILES = {
    "mine/__init__.py": "",
    "mine/far.py": "def deep(x):\n    return x * 2\n\ndef unused():\n    return 0\n",
    "mine/late.py": "def later(x):\n    return x + 4\n",
    "mine/helpers.py": """
import functools
from mine.far import deep

LIMITS = {"long": 7}

@functools.lru_cache
def helper(x, power=3):
    return deep(x) ** power + LIMITS["long"]
""",
    "my_rewards.py": '''
import dataclasses, functools, json, re, threading
import mine.helpers

WORDS, PATTERN, table = {"ship", "pier", "dock"}, re.compile("a+"), [0.5]

def function(completions, **_):
    """Says what it does."""
    from mine import late
    with open("bonus.json") as file:
        bonus = json.load(file)
    return [mine.helpers.helper(len(c)) + late.later(bonus) + table[0] + (c in WORDS) for c in completions]

class Base:
    floor = 11
    def scaled(self, x):
        return x / 5 + self.floor

@dataclasses.dataclass
class Judge(Base):
    weight: float = 0.25
    def __post_init__(self):
        self.lock, self.again = threading.Lock(), self.score
    @property
    def found(self):
        return bool(PATTERN.search("aa"))
    def score(self, completions, **_):
        return [self.scaled(self.weight) + self.found for c in completions]
    __call__ = score

def making(bonus):
    return lambda completions, **_: [bonus for _ in completions]

def keyed(completions, key, **_):
    return list(map(key, completions))

rewards = [function, Judge(0.75).score, Judge(), making(13), functools.partial(keyed, key=mine.far.deep)]
''',
    "bonus.json": "17",
}
FUNCTION, METHOD, OBJECT, CLOSURE, PARTIAL = range(5)
PRINT = "import json, my_rewards; from georeason.runs.reach import reach; r = reach([], my_rewards.rewards); "
PRINT += "print(json.dumps([r.callables, r.code, r.unknown]))"


@pytest.fixture
def reached(tmp_path, monkeypatch):
    """Writes the user's files with an edit, and imports them anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "my_rewards")]:
            del sys.modules[name]
        linecache.clearcache()

    def load(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text.replace(old, new) if old else text)
        forget()
        importlib.invalidate_caches()
        return reach([], importlib.import_module("my_rewards").rewards)

    yield load
    forget()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("x * 2", "x * 3", {FUNCTION, PARTIAL}),  # a helper's helper, two modules away
        ("x + 4", "x + 5", {FUNCTION}),  # imported inside the function
        ('"long": 7', '"long": 8', {FUNCTION}),
        ("power=3", "power=4", {FUNCTION}),
        ('"dock"', '"quay"', {FUNCTION}),
        ("[0.5]", "[0.6]", {FUNCTION}),
        ('"a+"', '"b+"', {METHOD, OBJECT}),
        ("floor = 11", "floor = 12", {METHOD, OBJECT}),
        ("x / 5", "x / 6", {METHOD, OBJECT}),
        ("Judge(0.75)", "Judge(0.8)", {METHOD}),
        ("making(13)", "making(14)", {CLOSURE}),
        ("key=mine.far.deep", "key=len", {PARTIAL}),
        ("return 0", "return 1", set()),  # nothing reaches it
        ("Says what it does.", "Says more.", set()),
        ("def deep(x):\n    return x * 2", "# Why.\n\ndef deep(x: int):\n    return (\n      x*2  # twice\n)", set()),
        ('LIMITS["long"]', "LIMITS[\n'long'\n]", set()),
    ],
)
def test_an_edit_changes_the_rewards_that_reach_it_and_no_other(reached, old, new, changed):
    before, after = reached(), reached(old, new)
    assert not before.unknown
    assert {
        i for i, pair in enumerate(zip(before.callables, after.callables, strict=True)) if len({*pair}) > 1
    } == changed


def test_a_file_that_a_reward_names_counts(reached):
    before, after = reached(), reached("17", "18")
    assert before.code["file bonus.json"] != after.code["file bonus.json"]


@pytest.mark.slow
def test_every_kind_of_callable_is_the_same_in_a_new_process(reached, tmp_path):
    here = reached()
    path = os.pathsep.join([str(tmp_path), str(Path(ear.__file__).parents[2])])
    environment = os.environ | {"PYTHONHASHSEED": "1234", "PYTHONPATH": path}
    printed = subprocess.run([sys.executable, "-c", PRINT], env=environment, check=True, capture_output=True).stdout
    assert json.loads(printed) == [here.callables, here.code, []]


def test_the_code_that_runs_counts_and_not_a_later_edit_of_its_file(reached, tmp_path):
    """As in a kernel that imported a module before it was edited."""
    edited = reached("x * 2", "x * 9")
    (tmp_path / "old.py").write_text("def deep(x):\n    return x * 77\n")
    old = importlib.import_module("old").deep
    del sys.modules["old"]
    shutil.copy(tmp_path / "mine" / "far.py", tmp_path / "old.py")
    assert reach([], [partial(sys.modules["my_rewards"].keyed, key=old)]).callables != [edited.callables[PARTIAL]]


def test_lambdas_of_one_line_arrays_and_variables_are_told_apart(monkeypatch):
    first, second = lambda **_: [1], lambda **_: [2]
    tables = [partial(first, table=np.arange(2000) == number) for number in (1000, 1001)]
    assert len({*reach([], [first, second, *tables]).callables}) == 4

    def from_outside(**_):
        return [float(os.environ["MY_BONUS"])]

    monkeypatch.setenv("MY_BONUS", "1")
    before = reach([], [from_outside]).code
    monkeypatch.setenv("MY_BONUS", "2")
    assert reach([], [from_outside]).code != before


def test_what_has_no_fingerprint_is_named():
    numbers, lock = (number for number in range(9)), threading.Lock()
    assert reach([], [lambda **_: [next(numbers)]]).unknown == ["a generator"]
    assert reach([], [lambda name, **_: globals()[name]]).unknown == ["what <lambda> gets from globals"]
    assert not reach([], [lambda **_: [lock.locked()]]).unknown


def test_the_librarys_rewards_count_as_its_code_and_their_weights_as_the_users(monkeypatch):
    before = reach([], ear_reward_functions())
    assert reach([], ear_reward_functions(EarWeights(tags=0.4))).callables != before.callables
    monkeypatch.setitem(ear.ALPHA, "object", 1.0)
    after = reach([], ear_reward_functions())
    assert after.callables == before.callables
    assert "rewards.ear.entity_reward" in [name for name in before.code if before.code[name] != after.code[name]]


@pytest.mark.slow
def test_the_library_without_its_comments_and_layout_is_the_same_code_but_for_one_edit(tmp_path):
    library = shutil.copytree(
        Path(ear.__file__).parents[1], tmp_path / "georeason", ignore=shutil.ignore_patterns("*.pyc")
    )
    for path in library.rglob("*.py"):
        source = ast.unparse(ast.parse(path.read_text()))
        path.write_text(source.replace("iou > 0.75", "iou > 0.7") if path.match("rewards/ear.py") else source)
    script = "from georeason.runs.reach import reach; from georeason.rewards import ear_reward_functions as f; "
    script += "import json; print(json.dumps(reach([f]).code))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    edited = json.loads(subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True).stdout)
    ours = reach([ear_reward_functions]).code
    assert {"data.answers.parse_answer", "data.boxes.iou"} < ours.keys() == edited.keys()
    assert [name for name in ours if ours[name] != edited[name]] == ["rewards.ear.r"]


def test_a_reward_in_a_notebook_is_the_same_after_a_comment_and_not_after_an_edit():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    main, shell = sys.modules["__main__"], InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))

    def run(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()
        return reach([], [shell.user_ns["reward"]]).callables

    try:
        reward = "def reward(completions, **_):\n    return [size(c.data) for c in completions]"
        first = run("import math\ndef size(x):\n    return math.log(len(x))", reward)
        assert run("data = 'is an attribute there'", f"# Why.\n{reward.replace('[size', '[  size')}") == first
        assert run("def size(x):\n    return math.log2(len(x))") != first
    finally:
        sys.modules["__main__"] = main


@pytest.mark.slow
def test_making_an_optimizer_changes_no_code():
    class Fresh(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure=None):
            return 1

    before = reach([], [Fresh]).callables
    Fresh([torch.zeros(1, requires_grad=True)])  # torch now wraps the class's step
    assert reach([], [Fresh]).callables == before


def test_a_public_name_counts_the_same_before_and_after_its_first_use(monkeypatch):
    def explore():
        return georeason.Groups(2)

    monkeypatch.delitem(vars(georeason), "Groups", raising=False)
    before = reach([], [explore])
    assert explore().leaves == 2
    assert reach([], [explore]) == before
    assert "train.grpo.Groups" in before.code


def test_what_a_package_caches_on_its_function_is_no_change(monkeypatch):
    before = reach([token_logprobs]).code
    monkeypatch.setattr(inspect.unwrap(torch.utils.checkpoint.checkpoint), "_cached", [1], raising=False)
    assert reach([token_logprobs]).code == before
