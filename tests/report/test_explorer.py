import json

import quantkit
from tests.builder import Net, normal, serialize


def test_ops_are_keyed_by_name_or_else_by_index(tmp_path):
    net = Net("")
    x = net.input([1, 8])
    for name in ("first", "twin", "twin", "0"):
        x = net.dense(x, 8, name=name)
    model, data, path = serialize({"predict": net.graph(x)}), normal(16, 8), tmp_path / "errors.json"
    found = quantkit.compare(model, quantkit.quantize(model, data, effort="fast"), data, explorer=path)
    ((graph_id, graph),) = json.loads(path.read_text()).items()
    assert graph_id == "predict"
    values = [{"value": round(layer.own_sqnr_db, 1)} for layer in found.diagnosis.layers if layer.at]
    assert graph["results"] == dict(zip(["first", "1", "2", "3"], values, strict=True))
    limits = [threshold["value"] for threshold in graph["thresholds"]]
    assert limits == sorted(limits)
