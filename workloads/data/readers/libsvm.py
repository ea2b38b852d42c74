"""The reader of LIBSVM files, whose lines are `label index:value ...`."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, vstack

from workloads.common.errors import InputError
from workloads.data import features
from workloads.data.dataset import Dataset, DataSplit
from workloads.data.placeholder_labels import make_hidden_labels_error
from workloads.io import limits
from workloads.io.files import count_lines, hash_files, open_text
from workloads.io.name_matching import quote_value

# A dataset within both of these limits is stored dense, however sparse it is.
_MAX_DENSE_FEATURES = 1024
_MAX_DENSE_BYTES = 2**27
_SPARSE_BYTES_PER_VALUE = 8  # a float32 and an int32 index
_CHUNK_CHARACTERS = 2**22  # parsed at a time
_IGNORED_PATTERN = r"#.*|\sqid:\S*"  # comments and query ids
_MISSING_LABEL_PATTERN = r"(?i):|^(\?|nan?)$"  # a feature or a placeholder where the label belongs


def read_libsvm(path: Path, test_path: Path | None) -> Dataset:
    """Read both files with one feature count. Indices are 1-based unless either file has a 0."""
    paths = [path] if test_path is None else [path, test_path]
    splits = [_read_split(file, is_test=index > 0) for index, file in enumerate(paths)]
    if not splits[0].x.nnz:
        raise InputError(
            f"{path}: no line has features; write lines as `label index:value ...`",
            code="no_features",
        )
    index_base = min(int(split.x.indices.min(initial=1)) for split in splits)
    feature_count = max(split.x.shape[1] for split in splits) - index_base
    dtype = features.select_storage_dtype(*(split.x.data for split in splits))
    is_dense = _should_store_dense(splits, feature_count, dtype)

    def convert_matrix(x: csr_array) -> np.ndarray | csr_array:
        values = x.data.astype(dtype if is_dense else np.result_type(dtype, np.float32))
        indices = x.indices.astype(np.int32) - index_base
        row_offsets = x.indptr.astype(np.int32)
        matrix = csr_array((values, indices, row_offsets), shape=(x.shape[0], feature_count))
        return matrix.toarray() if is_dense else matrix

    data = Dataset(splits[0], splits[1] if test_path else None, hash_files(*paths))
    return features.map_features(data, convert_matrix)


def _should_store_dense(
    splits: list[DataSplit], feature_count: int, dtype: type[np.number]
) -> bool:
    """Return whether the dense form is small, or at most twice the size of the sparse form."""
    dense_bytes = sum(map(len, splits)) * feature_count * np.dtype(dtype).itemsize
    sparse_bytes = _SPARSE_BYTES_PER_VALUE * sum(int(split.x.nnz) for split in splits)
    is_small = feature_count <= _MAX_DENSE_FEATURES and dense_bytes <= _MAX_DENSE_BYTES
    return is_small or dense_bytes <= 2 * sparse_bytes


def _read_split(path: Path, *, is_test: bool) -> DataSplit:
    """Read one file as a CSR array whose column indices are those in the file."""
    count_lines(path)  # enforces the limits before the file is loaded
    chunks = []
    first_line = 1
    with open_text(path) as file:
        while lines := file.readlines(_CHUNK_CHARACTERS):
            chunks.append(_parse_chunk(path, lines, first_line, is_test))
            first_line += len(lines)
    if not any(map(len, chunks)):
        raise InputError(
            f"{path}: no rows; write lines as `label index:value ...`", code="empty_table"
        )
    y = np.concatenate([chunk.y for chunk in chunks])
    x = vstack([chunk.x for chunk in chunks], "csr")
    x.resize(len(y), x.indices.max(initial=0) + 1)
    return DataSplit(x, y)


def _parse_chunk(path: Path, lines: list[str], first_line: int, is_test: bool) -> DataSplit:
    """Parse `lines`. Arrow reports no position, so on an error, bisect to find the invalid line."""
    try:
        return _parse_lines(pa.array(lines, pa.large_string()))
    except ValueError as error:
        if len(lines) > 1:  # one of these calls raises
            middle = len(lines) // 2
            _parse_chunk(path, lines[:middle], first_line, is_test)
            _parse_chunk(path, lines[middle:], first_line + middle, is_test)
        location = f"{path}, line {first_line}"
        code = error.code if isinstance(error, InputError) else "non_numeric_value"
        if is_test and code == "missing_label":
            raise make_hidden_labels_error(location, str(error)) from None
        raise InputError(
            f"{location}: cannot parse {quote_value(lines[0].strip())} "
            f"({str(error)[:100]}); write one number as the label, then `index:value` pairs with "
            "increasing indices",
            code=code,
        ) from None


def _parse_lines(lines: pa.Array) -> DataSplit:
    """Parse all `lines` at once with Arrow's string kernels. Raise a `ValueError` if invalid."""
    stripped = pc.utf8_trim_whitespace(pc.replace_substring_regex(lines, _IGNORED_PATTERN, ""))
    tokens = pc.utf8_split_whitespace(stripped.filter(pc.not_equal(stripped, "")))
    feature_tokens = pc.list_slice(tokens, 1)
    pairs = pc.split_pattern(feature_tokens.flatten(), ":", max_splits=1)
    if len(pairs.flatten()) != 2 * len(pairs):
        raise InputError("a feature has no colon", code="invalid_libsvm")
    labels = pc.list_element(tokens, 0)
    if pc.any(pc.match_substring_regex(labels, _MISSING_LABEL_PATTERN)).as_py():
        raise InputError("the label is missing", code="missing_label")
    y = _parse_floats(labels)
    indices, values = _parse_floats(pairs.flatten()).reshape(-1, 2).T
    if not (np.isfinite(values).all() and np.isfinite(y).all()):
        raise InputError("a value is NaN or infinite", code="non_finite_value")
    is_valid = (indices >= 0) & (indices <= limits.MAX_FEATURES) & (indices == np.floor(indices))
    if not is_valid.all():
        raise InputError(
            f"a feature index must be an integer from 0 to {limits.MAX_FEATURES:,}, "
            f"not {indices[is_valid.argmin()]:.15g}",
            code="invalid_feature_index",
        )
    x = csr_array(
        (values.copy(), indices.astype(np.int32), feature_tokens.offsets.to_numpy()),
        shape=(len(y), limits.MAX_FEATURES + 1),
    )
    if not x.has_canonical_format:
        raise InputError(
            "feature indices must be strictly increasing", code="unsorted_feature_indices"
        )
    return DataSplit(x, y)


def _parse_floats(tokens: pa.Array) -> np.ndarray:
    return np.asarray(tokens.cast(pa.float64()).to_numpy())
