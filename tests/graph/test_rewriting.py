"""What the driver does for every rule."""

from dataclasses import replace

import pytest

from quantkit.graph.model import Model
from quantkit.graph.rewriting import apply_rules, rule
from quantkit.graph.structure import check_structure
from tests.builder import Net


def chain(*kinds):
    net = Net()
    x = net.input((1, 4))
    for kind in kinds:
        x = net(kind, x)
    return net.graph(x)


def kinds_in(graph):
    check_structure(Model([graph]))
    return [op.kind for op in graph.ops]


@rule("NEG")
def halves(op, build):
    build.op("MUL", [build("MUL", op.input(0), -0.5), 2.0], op.outputs)


@rule("ABS")
def skip_negation(op, build):
    writer = build.edges.producer.get(op.input(0))
    if writer and writer.kind == "NEG":
        build.changed(inputs=writer.inputs)


def test_the_parts_answer_to_the_replaced_op_and_the_last_has_its_key():
    graph = chain("SIN", "NEG", "COS")
    old = graph.ops[1]
    assert apply_rules(graph, [halves]) == {"halves": 1}
    assert kinds_in(graph) == ["SIN", "MUL", "MUL", "COS"]
    assert [op.formerly for op in graph.ops] == [(), old.identities, old.identities, ()]
    assert [op.key for op in graph.ops[1:3]] == [f"{old.key}/halves/2", old.key]


def test_a_rule_can_be_narrowed_and_its_result_refused():
    graph = chain("NEG")
    assert not apply_rules(graph, [halves.where(lambda op: False), replace(halves, accepts=lambda op, parts: False)])
    assert kinds_in(graph) == ["NEG"]


def test_a_fusion_stands_for_all_the_ops_that_it_removes():
    @rule("SIN")
    def fuse(op, build):
        reader = build.edges.only_consumer(op.output)
        build.remove(reader)
        build.changed(outputs=reader.outputs)

    graph = chain("SIN", "COS", "ABS")
    first, second, _ = graph.ops
    apply_rules(graph, [fuse])
    assert kinds_in(graph) == ["SIN", "ABS"]
    assert graph.ops[0].formerly == (*first.identities, *second.identities)


@pytest.mark.parametrize(("repeat", "left"), [(False, ["NEG", "NEG", "ABS"]), (True, ["ABS"])])
def test_rules_repeat_on_request_and_what_they_leave_unread_is_pruned(repeat, left):
    graph = chain("NEG", "NEG", "NEG", "ABS")
    apply_rules(graph, [skip_negation], repeat=repeat)
    assert kinds_in(graph) == left


def test_an_op_that_is_still_read_is_not_pruned():
    graph = chain("NEG", "ABS")
    graph.outputs.append(graph.ops[0].output)
    assert apply_rules(graph, [skip_negation])
    assert kinds_in(graph) == ["NEG", "ABS"]


@rule("SIN")
def endless(op, build):
    build.changed(inputs=[build("ADD", op.input(0), 0.0)])


def test_keys_stay_unique_when_a_rule_rewrites_an_op_twice():
    graph = chain("SIN")
    apply_rules(graph, [endless])
    apply_rules(graph, [endless])
    keys = [item.key for item in (*graph.ops, *graph.tensors())]
    assert kinds_in(graph) == ["ADD", "ADD", "SIN"]
    assert len(set(keys)) == len(keys)


def test_a_rule_that_never_settles_is_named():
    with pytest.raises(RuntimeError, match="endless keeps rewriting SIN"):
        apply_rules(chain("SIN"), [endless], repeat=True)
