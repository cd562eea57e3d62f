"""Validation of LightGBM model text. LightGBM does not check it: one wrong number causes an endless loop or a crash."""

import re

import numpy as np

MAX_LEAVES = 4096

_HEADER_PATTERN = re.compile(
    r"tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nlabel_index=0\nmax_feature_idx=(?P<max_index>\d+)\n"
    r"objective=(?:binary sigmoid:1|regression)\n(?:average_output\n)?"
    r"feature_names=(?P<names>[\w ]+)\nfeature_infos=(?P<ranges>[-+.:\w\[\] ]+)\n",
    re.ASCII,
)
_SPLIT_KEYS = (
    *("split_feature", "split_gain", "threshold", "decision_type", "left_child", "right_child"),
    *("internal_value", "internal_weight", "internal_count"),
)
_LEAF_KEYS = ("leaf_value", "leaf_weight", "leaf_count")
_NUMERIC_DECISION_TYPES = (0, 2, 4, 6, 8, 10)


def validate_model_text(text: str) -> str:
    """Validate a LightGBM model, and rebuild its text from only the fields that prediction needs.

    Args:
        text: The output of `Booster.model_to_string`, as read from a model file.

    Returns:
        Model text that is safe to load.

    Raises:
        ValueError: If a field is invalid. The message names the field.
    """
    header = _HEADER_PATTERN.match(text)
    _check_field("header", header and "\nend of trees\n" in text)
    assert header
    column_count = int(header["max_index"]) + 1
    _check_field("feature list", len(header["names"].split()) == len(header["ranges"].split()) == column_count)
    _check_field("split type", not re.search(r"\n(?:num_cat|is_linear)=(?!0\n)", text))

    keys = ("num_leaves", "shrinkage", *_SPLIT_KEYS, *_LEAF_KEYS)
    lines_by_key = {key: re.findall(rf"\n{key}=([-+. \deinf]*)(?=\n)", text, re.ASCII) for key in keys}
    _check_trees(lines_by_key, column_count)
    template = "Tree={}\nnum_cat=0\n" + "".join(f"{key}={{}}\n" for key in keys) + "\n"
    trees = (template.format(index, *lines) for index, lines in enumerate(zip(*lines_by_key.values(), strict=True)))
    return f"{header[0]}\n{''.join(trees)}end of trees\n"


def _check_trees(lines_by_key: dict[str, list[str]], column_count: int) -> None:
    """Check the structure of all trees. `lines_by_key` holds one line per tree for each key."""

    def parse_integers(key: str) -> np.ndarray:
        return np.array(" ".join(lines_by_key[key]).split(), np.int64)

    leaf_counts = parse_integers("num_leaves")
    _check_field("num_leaves", len(leaf_counts) and leaf_counts.min() >= 1 and leaf_counts.max() <= MAX_LEAVES)
    for key in (*_SPLIT_KEYS, *_LEAF_KEYS):
        value_counts = np.array([len(line.split()) for line in lines_by_key[key]])
        is_omitted = (leaf_counts == 1) & (key == "leaf_weight")  # LightGBM omits it for a tree with no split
        _check_field(key, ((value_counts == leaf_counts - (key in _SPLIT_KEYS)) | is_omitted).all())
    _check_field("split_feature", np.isin(parse_integers("split_feature"), np.arange(column_count)).all())
    _check_field("decision_type", np.isin(parse_integers("decision_type"), _NUMERIC_DECISION_TYPES).all())

    # A child is a later split or, if negative, the leaf ~child. If each has one parent, the nodes form a tree.
    split_counts = leaf_counts - 1
    tree_start = np.repeat(np.cumsum(split_counts) - split_counts, split_counts)
    tree_size = np.repeat(split_counts, split_counts)
    parent = np.arange(len(tree_start)) - tree_start
    children = np.stack([parse_integers("left_child"), parse_integers("right_child")])
    is_in_range = np.where(children < 0, ~children <= tree_size, (parent < children) & (children < tree_size))
    _check_field("child index", is_in_range.all())
    _check_field("child index", len(np.unique(children + 2 * MAX_LEAVES * tree_start)) == children.size)


def _check_field(name: str, is_valid: object) -> None:
    if not is_valid:
        raise ValueError(f"invalid {name} in the LightGBM model text")
