"""The inputs that a module receives from arrays, tables, text and PyTorch datasets."""

import numpy as np
import pytest
import torch
from torch import nn

import des
from des.simulation.problem_factory import build_problem
from tests.helpers import build_config, raises_error, simulate
from tests.workloads.torch.model_zoo import FEATURES, LABELS, ROW_COUNT
from tests.workloads.torch.scenario_builders import TRAIN_ROW_COUNT, make_scenario, save_dataset
from workloads.models.array_backend import ArrayBackend

ROW_SCALES = np.linspace(1, 2, ROW_COUNT)


class InputConsumer(nn.Module):
    """Uses its input in the way that `usage` names."""

    def __init__(self, usage: str):
        super().__init__()
        self.usage = usage
        self.embedding = nn.Embedding(300, 3)
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        embedding = self.embedding
        match self.usage:
            case "id_and_floats":
                return embedding(x[:, 0].long()) + self.head(x[:, 1:])
            case "embedding":
                features = embedding(x)
            case "cast_and_embedding":
                features = embedding(x.long())
            case "weight_indexing":
                features = embedding.weight[x.long()]
            case "floats":
                features = x
            case "constant_indices":
                features = x.double() + embedding(torch.zeros_like(x).long()).sum()
            case "quantized_pixels":
                features = embedding((x * 255).round().long())
            case "conv1d":
                features = nn.functional.conv1d(x, embedding.weight[:2, :2, None])
        return self.head(features.flatten(1))


def load_first_input(usage, data, **workload):
    """Return the first training row, as an `InputConsumer` with `usage` receives it."""
    config = build_config(make_scenario({"kind": InputConsumer, "usage": usage}, data, workload))
    problem = build_problem(config, 1, config.workload.load_dataset(), ArrayBackend())
    inputs, _ = problem._batch_loader.prepare_batch("train", np.array([0]), seed=0)()
    return inputs[0]


@pytest.mark.parametrize("shape", [(6,), (2, 3), (5, 6, 2), (2, 3, 4), (2, 2, 2, 2)])
@pytest.mark.parametrize("usage", ["embedding", "cast_and_embedding", "weight_indexing"])
def test_tokens_are_passed_as_raw_integers(shape, usage, working_directory):
    x = np.random.default_rng(0).integers(20, size=(ROW_COUNT, *shape))
    actual = load_first_input(usage, save_dataset(x, LABELS))
    assert actual.dtype == torch.int64
    assert actual.tolist() == x[0].tolist()


@pytest.mark.parametrize(
    ("usage", "source_shape", "expected_shape", "divisor"),
    [
        ("floats", (6,), (6,), 1),
        ("floats", (2, 3), (1, 2, 3), 255),
        ("constant_indices", (2, 3), (1, 2, 3), 255),
        ("conv1d", (2, 3), (2, 3), 1),
        ("quantized_pixels", (2, 3), (1, 2, 3), 255),
    ],
)
def test_pixels_and_counts_are_passed_as_floats(
    usage, source_shape, expected_shape, divisor, working_directory
):
    x = np.random.default_rng(0).integers(200, size=(ROW_COUNT, *source_shape))
    actual = load_first_input(usage, save_dataset(x, LABELS))
    np.testing.assert_allclose(actual, x[0].reshape(expected_shape) / divisor, strict=True)


def test_table_with_id_column_is_not_standardized(working_directory):
    rows = "".join(f"{index % 7 + 100},{index / 4},{index % 3}\n" for index in range(40))
    (working_directory / "table.csv").write_text("user,age,y\n" + rows)
    data = {"kind": "table", "path": "table.csv", "label": "y"}
    assert load_first_input("id_and_floats", data, test_fraction=0).tolist() == [100, 0]
    assert load_first_input("floats", data, test_fraction=0).max() < -1
    with raises_error("standardized_tokens", key="workload.standardize"):
        load_first_input("id_and_floats", data, standardize=True)


class ScaledLinear(nn.Linear):
    """Takes features and a scale, either as two arguments or as one dict."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x, scale=None):
        if scale is None:
            x, scale = x["features"], x["scale"]
        return super().forward(x * scale[:, None])


def build_structured_datasets(structure: str):
    items = []
    for features, scale, label in zip(FEATURES, ROW_SCALES, LABELS, strict=True):
        inputs_by_structure = {
            "positional": (features, scale),
            "keywords": {"x": features, "scale": scale},
            "single_dict": {"features": features, "scale": scale},
        }
        items.append((inputs_by_structure[structure], label))
    return items[:TRAIN_ROW_COUNT], items[TRAIN_ROW_COUNT:]


@pytest.mark.parametrize("structure", ["positional", "keywords", "single_dict"])
def test_tuple_and_dict_inputs_match_forward_signature(structure, working_directory):
    overrides = {
        "workload": {"partition": "by_label"},
        "workers": {"all": {"count": 3, "compute": 1}},
    }
    structured_data = {"kind": build_structured_datasets, "structure": structure}
    actual = simulate(**make_scenario(ScaledLinear, structured_data, **overrides))
    linear = {"kind": "torch.nn:Linear", "in_features": 6, "out_features": 3}
    scaled_data = save_dataset(FEATURES * ROW_SCALES[:, None], LABELS)
    expected = simulate(**make_scenario(linear, scaled_data, **overrides))
    np.testing.assert_allclose(actual.w, expected.w, atol=1e-12)
    assert actual.run["test_loss"] == pytest.approx(expected.run["test_loss"])


def build_bigram_model(is_channels_first: bool):
    embedding = nn.Embedding(256, 256)
    embedding.register_forward_hook(
        lambda layer, inputs, logits: logits.transpose(1, 2) if is_channels_first else logits
    )
    return embedding


@pytest.mark.slow
@pytest.mark.parametrize("is_channels_first", [False, True])
def test_class_axis_is_found_when_context_length_equals_vocabulary_size(
    is_channels_first, working_directory
):
    (working_directory / "texts").mkdir()
    (working_directory / "texts/a.txt").write_text("abc" * 500)
    (working_directory / "texts/b.txt").write_text("xyxz" * 400)
    scenario = make_scenario(
        {"kind": build_bigram_model, "is_channels_first": is_channels_first},
        {"kind": "text", "path": "texts", "context": 256},
        {"partition": {"by_column": "file"}, "batch_size": 1},
        workers={"all": {"count": 2, "compute": 1}},
        step_size=10,
    )
    accuracies = des.run(scenario, "out").worker_metrics.set_index("site")["test_accuracy"]
    assert accuracies.to_dict() == {"a.txt": 1, "b.txt": 0.75}
