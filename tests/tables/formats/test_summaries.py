import pytest

from tests.tables.samples import read_content


@pytest.mark.parametrize(
    ("content", "row_count"),
    [
        ("firm,sales\nShell,5\nEni,7\nTotal,9\n", 3),
        ("firm,sales\nShell,5\nEni,7\nTotal,12\n", 2),
        ("firm,land,sales\nShell,UK,5\nEni,IT,7\nTotal,FR,9\n", 3),
        ("firm,a,b\nShell,5,1\nEni,7,2\n,12,3\n", 2),
        ("firm,a,b\nShell,5,1\nEni,7,2\n,12,4\n", 3),
        ("g,v\na,1\nb,2\nSubtotal,3\nc,4\nSubtotal,4\nTotal,7\nCount,3\nn=3\n", 3),
        ("line,v\ntax,1\nsubtotal,20\ntax,2\nsubtotal,31\n", 4),
        ("film,year\nUp,2003\nHeat,2005\nMean Girls,2004\n", 3),
        ("film,by,score\nUp,Al,5\nHeat,Bo,7\nTotal Recall,,6\n", 3),
        ("grade,x\nAverage,5\nGood,7\nAverage,6\n", 3),
        ("g,x\na,5\nb,7\nMean:,6\n", 2),
        ("name,age\nAl,5\nBo,7\nCy Young,\n", 3),
    ],
)
def test_only_true_totals_are_dropped(content, row_count):
    assert len(read_content(content)) == row_count


def test_keep_totals_keeps_total_row():
    assert len(read_content("firm,sales\nShell,5\nEni,7\nTotal,12\n", keep_totals=True)) == 3


def test_wide_row_with_only_a_label_in_its_first_cells_is_kept():
    header = ",".join(f"c{index}" for index in range(150))
    content = f"{header}\n" + f"a{',1' * 149}\n" * 3 + f"\nlate entry{',' * 148},1\n"
    assert len(read_content(content)) == 4
