import pytest

from workloads.io.name_matching import find_column_indices, find_matching_names


@pytest.mark.parametrize(
    ("name", "names", "expected"),
    [
        ("dog", ["Dog", "cat"], ["Dog"]),
        ("+1", ["1", "-1"], ["1"]),
        ("Dog", ["dog", "Dog"], ["Dog"]),
        ("DOG", ["dog", "Dog"], ["dog", "Dog"]),
        ("kQ7z", ["Kq7Z"], []),
        ("mW", ["MW"], []),
    ],
)
def test_name_matches_variants_unless_case_may_matter(name, names, expected):
    assert find_matching_names(name, names) == expected


def test_column_names_always_ignore_case():
    assert find_column_indices(["ph"], ["x", "pH"], "data.csv") == [1]
