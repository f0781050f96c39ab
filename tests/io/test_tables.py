from echotorch.io.tables import read_rows


def test_repeated_header_is_skipped_but_similar_row_is_kept(tmp_path):
    (tmp_path / "list.csv").write_text("study,path\nStudy,a.dcm\nStudy,Path\nother,b.dcm\n")
    assert list(read_rows(tmp_path / "list.csv", ["path"], ["study"])) == [
        (2, ["a.dcm", "Study"]),
        (4, ["b.dcm", "other"]),
    ]
