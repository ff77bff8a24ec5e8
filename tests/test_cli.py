import json
import subprocess
import sys

from support import write_nwpu

from georeason.cli import main
from georeason.data.examples import Prediction, read_examples, write_records


def test_data_then_score(tmp_path, capsys):
    write_nwpu(tmp_path / "nwpu", 10)
    examples, predictions = tmp_path / "examples.jsonl", tmp_path / "predictions.jsonl"
    command = ["data", "nwpu", str(tmp_path / "nwpu"), "--out", str(examples)]
    assert main(command) == 0
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err

    test = [example for example in read_examples(examples) if example.split == "test"]
    write_records(predictions, [Prediction(id=example.id, entities=example.entities[:1]) for example in test[1:]])
    assert main(["score", str(examples), str(predictions), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["sub"], scores["obj"], scores["n"], scores["missing"]) == (75, 0, 4, 1)

    write_records(predictions, [Prediction(id="stranger", entities=[])])
    assert main(["score", str(examples), str(predictions)]) == 1
    assert "stranger" in capsys.readouterr().err


def test_the_light_modules_do_not_import_torch():
    modules = "georeason.cli, georeason.rewards, georeason.metrics, georeason.data.builder"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
