import pytest

from tests.helpers import raises_error


def make_label_csv(labels):
    return "a,y\n" + "".join(f"1,{label}\n" for label in labels)


@pytest.mark.parametrize(
    ("labels", "positive", "expected"),
    [
        (["-1", "+1", "-1"], [], [0, 1, 0]),
        (["2", "1.0", "1"], [], [1, 0, 0]),
        (["TRUE", "false", "True"], [], [1, 0, 1]),
        (["TRUE", "false", "True"], [False], [0, 1, 0]),
        (["0", "3", "1"], [1, 3.0], [0, 1, 1]),
        (["cat", "dog", "eel"], "Dog", [0, 1, 0]),
    ],
)
def test_binary_labels_are_encoded(load_table, labels, positive, expected):
    data = load_table(make_label_csv(labels), "binary", positive=positive)
    assert data.train.y.tolist() == expected
    assert len(data.classes) == 2


@pytest.mark.parametrize(
    ("labels", "task", "code", "mentions"),
    [
        ([0, 1, 2], "binary", "non_binary_labels", ["`positive`", "`softmax`"]),
        ([0, 0], "classes", "single_class", ["'0'"]),
        ([i + 0.5 for i in range(21)], "classes", "continuous_labels", ["`linear`"]),
        (range(10_001), "classes", "limit_exceeded", ["10,001", "10,000"]),
    ],
)
def test_labels_unsuitable_for_task_are_rejected(load_table, labels, task, code, mentions):
    with raises_error(code, mentions=["data.csv", *mentions]):
        load_table(make_label_csv(labels), task)


@pytest.mark.parametrize(
    ("positive", "code", "mentions"),
    [("yess", "unknown_label", ["'yess'", "'yes'"]), (["yes", "no"], "single_class", [])],
)
def test_invalid_positive_option_is_rejected(load_table, positive, code, mentions):
    with raises_error(code, key="workload.data.positive", mentions=["data.csv", *mentions]):
        load_table(make_label_csv(["no", "yes"]), positive=positive)
