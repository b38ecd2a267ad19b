"""A shortened name keeps its layer's number."""

import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantkit.graph.names import ELLIPSIS, short_name

KERAS = "net/activation_16/Relu;net/batch_normalization_16/FusedBatchNormV3;net/conv2d_8/BiasAdd;{}"
TORCH = (
    "app.Wrapper/lib.models.encoder.Encoder_encoder/lib.models.encoder.Block_{}/lib.models.encoder.Attention_attention"
)
LINEAR = f"{TORCH.format(11)}/torch.nn.modules.linear.Linear_q_lin;2"


@pytest.mark.parametrize("most", [22, 32, 50])
@pytest.mark.parametrize(
    ("name", "telling"),
    [
        (KERAS.format("net/conv2d_8/Conv2D1"), "activation_16"),
        (LINEAR, "Block_11"),
        ("functional_1/encoder/transformer/layer_7/attention/self/query/Tensordot/MatMul_1", "layer_7"),
        ("/model/decoder/layers.23/self_attention/rotary_embedding/Concat_output_0", "layers.23"),
        ("efficientnetb0/block5c_project_conv/Conv2D;efficientnetb0/block5c_project_bn/FusedBatchNormV3", "block5c"),
        ("model/a_very_long_name_for_a_depthwise_separable_convolution_12/BiasAdd", "convolution_12"),
        (f"{'app.convert.Wrapper/app.Net_wrapped;;' * 3}33", "33"),
    ],
)
def test_the_number_stays(name, telling, most):
    assert telling in short_name(name, most)


def test_with_more_room_the_layer_is_named_too():
    assert "conv2d_8" in short_name(KERAS.format("net/conv2d_8/Conv2D1"), 32)
    assert short_name(LINEAR, 32).endswith("Linear_q_lin;2")


def test_another_layer_that_shares_a_constant_is_left_out():
    assert "conv2d_3" not in short_name(KERAS.format("net/conv2d_3/Conv2D"), 80)


@given(st.lists(st.sampled_from([*"/;_.a7", "conv2d_3", "torch.nn.Linear", "Relu6"]), max_size=60), st.integers(3, 60))
def test_it_fits_and_is_a_pattern_for_the_name(pieces, most):
    name = "".join(pieces)
    short = short_name(name, most)
    assert len(short) <= most and fnmatch.fnmatchcase(name, short.replace(ELLIPSIS, "*"))
