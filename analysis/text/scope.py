"""The phrase that tells to which settings a sentence applies."""

from collections.abc import Collection

from analysis.common import formatting
from analysis.study.study_view import StudyView

MAX_NAMES_PER_SENTENCE = 4


def describe_scope(study_view: StudyView, setting_ids: Collection[int]) -> str:
    """Return a phrase with a leading space, such as ` for dude (2 of 3 cases)` or ` throughout`.

    `setting_ids` must be selected. The phrase is empty if only one setting is selected.
    """
    if len(setting_ids) == len(study_view.selected_settings):
        return "" if len(setting_ids) == 1 else " throughout"
    case_count = len(study_view.selected_cases)
    counts = study_view.settings["algorithm"][list(setting_ids)].value_counts(sort=False)
    names = list(counts.index)
    if (counts < case_count).any():
        names = [
            f"{name} (all cases)"
            if count == case_count
            else f"{name} ({count} of {case_count} cases)"
            for name, count in counts.items()
        ]
    return f" for {formatting.format_list(names, MAX_NAMES_PER_SENTENCE)}"
