import json

from experiments import digits


def test_a_quick_study_writes_its_result(tmp_path, capsys):
    digits.main("rules", only=("uniform",), steps=2, runs=tmp_path, out=tmp_path)
    result = json.loads((tmp_path / "digits-rules.json").read_text())["uniform"]
    assert (result["steps"], result["test_examples"], result["seed"]) == (2, 2000, 0)
    assert f"| `uniform` | {result['test_accuracy']:.2%} |" in capsys.readouterr().out
