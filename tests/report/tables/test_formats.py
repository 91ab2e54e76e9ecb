import csv
import io
import shutil
import subprocess
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dmgbench.report.benchmark.page import format_markdown_report
from dmgbench.report.benchmark.sections import build_report
from dmgbench.report.tables.formats import escape_latex, format_csv, format_latex, format_markdown_table
from dmgbench.report.tables.table import Table, format_count, format_number
from tests.report.factories import (
    SPECIAL_CHARACTER_NAME,
    make_eval_result,
    make_model_scores,
    make_result_files,
    make_speed_result,
)

NAME_STRATEGY = st.text("ab1 =+-@|\\*_`[]()<>&#$%{}~^!\"',;\n\r\té", min_size=1)
property_settings = settings(max_examples=150)


def parse_csv_output(*tables):
    return list(csv.reader(io.StringIO(format_csv(tables).removeprefix("\ufeff"), newline="")))


TABLE = Table(
    "Scores", ["Model", "F1", "Pixels"], [["a_b", format_number(-0.5, "{}"), format_count(1234)]], ["50% of it."]
)


def test_markdown_table_escapes_and_aligns_cells():
    expected_markdown = (
        "### Scores\n\n| Model | F1 | Pixels |\n| --- | ---: | ---: |\n| a\\_b | -0.5 | 1,234 |\n\n50% of it."
    )
    assert format_markdown_table(TABLE) == expected_markdown


def test_csv_omits_thousands_separators():
    assert parse_csv_output(TABLE) == [["Scores"], TABLE.columns, ["a_b", "-0.5", "1234"], ["50% of it."], []]


def test_latex_escapes_special_characters():
    latex_source = format_latex([TABLE])
    assert "\\begin{tabular}{lrr}" in latex_source
    assert "a\\_b & -0.5 & 1,234 \\\\\n" in latex_source
    assert "50\\% of it." in latex_source
    assert escape_latex("\\input{x} --a [1]") == r"\textbackslash{}input\{x\} -{}-a {[}1{]}"


def test_all_formats_export_same_table_count():
    report = build_report(
        make_result_files(
            make_eval_result(make_model_scores("a", 50), make_model_scores("b", 80)), make_speed_result({"a": 1e6})
        )
    )
    table_count = len(report.tables)
    assert table_count > 10
    assert (
        format_markdown_report(report).count("\n### ") == format_latex(report.tables).count("\\caption") == table_count
    )
    assert parse_csv_output(*report.tables).count([]) == table_count


@property_settings
@given(NAME_STRATEGY)
def test_csv_escapes_formula_prefixes(name):
    cells = [cell for row in parse_csv_output(Table(name, [name, "x"], [[name, f"{name}a"]], [name])) for cell in row]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert cells[3] in (name, f"'{name}")


@property_settings
@given(NAME_STRATEGY.map(lambda name: " ".join(name.split())).filter(bool))
def test_markdown_renders_names_verbatim(name):
    html = MarkdownIt("js-default", {"html": True}).render(
        format_markdown_table(Table("T", ["A", "B"], [[name, "1"]], [name]))
    )
    cell, note = html.partition("<td>")[2].partition("</td>")[0], html.partition("<p>")[2].partition("</p>")[0]
    assert "<" not in cell + note
    assert unescape(cell) == unescape(note) == name


def test_latex_compiles_with_special_characters(tmp_path):
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("pdflatex with booktabs is not installed")
    name = SPECIAL_CHARACTER_NAME.removesuffix(" 東京")  # non-Latin scripts require XeLaTeX and a font
    report = build_report(
        make_result_files(
            make_eval_result(make_model_scores(name, 50), make_model_scores("[b]*^~#", 80)),
            make_speed_result({name: 1e6}),
        )
    )
    (tmp_path / "tables.tex").write_text(format_latex(report.tables), "utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{tables}\end{document}"
    )
    process = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"")
    assert process.returncode == 0, process.stdout.decode(errors="replace")[-1500:]
