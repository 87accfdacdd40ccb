import pytest

from codegen.kernels import emit_kernels
from codegen.rules import emit_rules
from codegen.table import TableError, load_table


def load(tmp_path, row):
    table = tmp_path / "ops.yaml"
    table.write_text(f"family:\n  {row}\n")
    return load_table(table)


def test_one_row_yields_three_kernels_and_a_rule(tmp_path):
    rows = load(tmp_path, "sub.Tensor: {promote: Common, rule: self - alpha * other}")
    kernels = emit_kernels(rows)
    for entry in (
        '"sub.Tensor", Variant::Functional',
        '"sub_.Tensor", Variant::InPlace',
        '"sub.out", Variant::Out',
    ):
        assert entry in kernels
    assert "call.promote(Common, {0, 1}, {2});" in emit_rules("family", rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("sub.Tensor: {rule: self - other}", "ignores alpha"),
        ("subtract_twice: {rule: self}", "no op named subtract_twice"),
        ("neg: {rule: -self, unused: [other]}", "no argument named other"),
        ("neg: {formula: -self}", "the row for neg is malformed"),
    ],
)
def test_a_mistake_in_the_table_is_named(tmp_path, row, message):
    with pytest.raises(TableError, match=message):
        load(tmp_path, row)
