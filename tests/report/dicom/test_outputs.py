"""DICOM SEG and SR, read back with pydicom and highdicom's parsers, and validated by dciodvfy and dsrdump."""

import io
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_array_equal
from pydicom.datadict import dictionary_VR
from pydicom.sr.codedict import codes

import echotorch as et
from echotorch.core.errors import InputError, OutputError
from echotorch.io.dicom_writer import write_dicom
from echotorch.report.dicom.codes import MEASURE_CODINGS, get_stage_code
from echotorch.report.dicom.study import write_dicom_report
from echotorch.report.dicom_seg import write_seg
from echotorch.report.dicom_sr import write_sr
from echotorch.report.measures import GLOBAL_MEASURES
from echotorch.segmentation.result import Segmentation

hd = pytest.importorskip("highdicom")
pytestmark = pytest.mark.filterwarnings("error:.*person name")

VALUES = {"edv": 120.5, "esv": 48.2, "ejection_fraction": 60.0, "global_strain": -18.25}
WITHHELD = dict.fromkeys(VALUES)
WRITERS = {
    "seg": write_seg,
    "sr": lambda path, *view: write_sr(path, [view], biplane=False, **VALUES),
    "echo": lambda path, *view: write_sr(path, [view], biplane=False, template=5300, **VALUES),
}
TWO_CHAMBER_CODE, FOUR_CHAMBER_CODE, THREE_CHAMBER_CODE = "399232001", "399214001", "399339008"
parametrize_writers = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def build_result(path, **changes):
    """Return a segmentation of ``path``: half an ellipse that shrinks from the first frame to the last."""
    cine = et.read_cine(path)
    (count, height, width), angles = cine.frames.shape, np.linspace(0, np.pi, 25)
    arcs = np.linspace(1, 0.6, count)[:, None, None] * -np.c_[np.cos(angles) / 5, np.sin(angles) / 2]
    inner, outer = (((arcs * k + (0.4, 0.8)) * (width, height)).astype(np.float32) for k in (1, 1.3))
    confidence, reasons = np.ones((count, 25)), (et.Reason.STILL,) * (count == 1)
    fields = ((0, count - 1),), reasons, (), True, False, False, None, inner[0], (height, width)
    return replace(
        Segmentation("4ch", inner, outer, confidence, confidence, *fields, cine.spacing, cine.aspect),
        **changes,
    )


@pytest.fixture
def write_source(tmp_path):
    """Return a writer of loops whose one-bit frames are not byte-aligned. A tag set to None is deleted."""

    def write(count=3, **tags):
        path = tmp_path / f"source {count}.dcm"
        write_dicom(path, et.Cine(np.zeros((count, 37, 41), np.uint8), (0.3, 0.2), np.arange(count) ** 2 / 9))
        data = pydicom.dcmread(path)
        for keyword, value in tags.items():
            if value is None:
                del data[keyword]
            else:
                data.add(pydicom.DataElement(keyword, dictionary_VR(keyword), value, validation_mode=0))
        data.save_as(path)
        return path

    return write


def list_validation_errors(path):
    if not (shutil.which("dciodvfy") and shutil.which("dsrdump")):
        pytest.skip("dciodvfy, of dicom3tools, or dsrdump, of dcmtk, is absent")
    data = pydicom.dcmread(path)
    if data.Modality == "SR":
        dump = subprocess.run(["dsrdump", path], capture_output=True, text=True, check=True)
        assert [line for line in dump.stderr.splitlines() if "support" not in line] == []
        # dciodvfy does not support the echo SOP class, so validate the modules as a Comprehensive SR.
        data.SOPClassUID = data.file_meta.MediaStorageSOPClassUID = pydicom.uid.ComprehensiveSRStorage
        data.save_as(path := path.with_name("comprehensive"))
    lines = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr.splitlines()
    assert {"Segmentation", "ComprehensiveSR", "USMultiFrameImage"} & set(lines)
    return [line for line in lines if line.startswith("Error")]


def iter_content_items(node, kind):
    for item in node.get("ContentSequence", ()):
        yield from [item] * (item.ValueType == kind)
        yield from iter_content_items(item, kind)


def get_code_value(sequence):
    return sequence[0].CodeValue


def get_referenced_frames(item):
    references = (image.ReferencedSOPSequence[0] for image in iter_content_items(item, "IMAGE"))
    return {r.ReferencedSOPInstanceUID: np.ravel(r.ReferencedFrameNumber).tolist() for r in references}


def test_seg_references_source_frames_and_has_no_spatial_position(tmp_path, write_source):
    path = write_source(5)
    result, image = build_result(path), pydicom.dcmread(path)
    write_seg(tmp_path / "seg", path, result)
    seg = hd.seg.segread(tmp_path / "seg")
    labels = seg.get_pixels_by_source_frame(image.SOPInstanceUID, [5, 1, 2, 3, 4], combine_segments=True)
    assert set(labels.ravel()) == {0, 1, 2}
    assert_array_equal(labels, result.masks()[[4, 0, 1, 2, 3]])
    assert [get_code_value(s.SegmentedPropertyTypeCodeSequence) for s in seg.SegmentSequence] == [
        "87878005",
        "49848007",
    ]
    assert (seg.StudyInstanceUID, seg.PixelAspectRatio) == (image.StudyInstanceUID, [2, 3])
    geometry = {"FrameOfReferenceUID", "ImagePositionPatient", "ImageOrientationPatient", "SliceThickness"}
    assert not geometry & {element.keyword for element in seg.iterall()}
    assert seg.ContentQualification == "RESEARCH"


def test_sr_measures_have_codes_units_and_frame_references(tmp_path, write_source):
    paths = [write_source(count) for count in (3, 4, 5)]
    two, four, three = (pydicom.dcmread(path).SOPInstanceUID for path in paths)
    views = [
        (path, build_result(path, view=view)) for path, view in zip(paths, ("2ch", "4ch", "3ch"), strict=True)
    ]
    write_sr(tmp_path / "sr", views, biplane=True, **VALUES)
    report = pydicom.dcmread(tmp_path / "sr")
    actual = {
        get_code_value(item.ConceptNameCodeSequence): (
            item.MeasuredValueSequence[0].NumericValue,
            get_code_value(item.MeasuredValueSequence[0].MeasurementUnitsCodeSequence),
            [get_code_value(method.ConceptCodeSequence) for method in iter_content_items(item, "CODE")],
            get_referenced_frames(item),
        )
        for item in iter_content_items(report, "NUM")
    }
    assert actual == {
        "18026-5": (120.5, "ml", ["125207", FOUR_CHAMBER_CODE, TWO_CHAMBER_CODE], {two: [1], four: [1]}),
        "18148-7": (48.2, "ml", ["125207", FOUR_CHAMBER_CODE, TWO_CHAMBER_CODE], {two: [3], four: [4]}),
        "18043-0": (60, "%", ["125207", FOUR_CHAMBER_CODE, TWO_CHAMBER_CODE], {two: [1, 3], four: [1, 4]}),
        "130670": (
            -18.25,
            "%",
            [FOUR_CHAMBER_CODE, TWO_CHAMBER_CODE, THREE_CHAMBER_CODE],
            {two: [1, 3], four: [1, 4], three: [1, 5]},
        ),
    }
    assert (report.VerificationFlag, report.ContentQualification) == ("UNVERIFIED", "RESEARCH")
    assert len(hd.sr.srread(tmp_path / "sr").content.get_image_measurement_groups()) == 4
    assert not list_validation_errors(tmp_path / "sr")


def test_withheld_values_are_omitted_with_reason(tmp_path, write_source):
    path, target = write_source(), tmp_path / "sr"
    write_sr(target, [(path, build_result(path))], biplane=False, **WITHHELD | {"ejection_fraction": 55})
    (item,) = iter_content_items(pydicom.dcmread(target), "NUM")
    assert [get_code_value(method.ConceptCodeSequence) for method in iter_content_items(item, "CODE")] == [
        "125208",
        FOUR_CHAMBER_CODE,
    ]
    write_sr(
        target, [(path, build_result(path, reason_codes=(et.Reason.NO_SECTOR,)))], biplane=False, **WITHHELD
    )
    assert not list(iter_content_items(pydicom.dcmread(target), "NUM"))
    assert any(
        "no ultrasound sector" in item.TextValue
        for item in iter_content_items(pydicom.dcmread(target), "TEXT")
    )
    assert not list_validation_errors(target)


@pytest.mark.parametrize("count", [1, 3])
def test_written_loop_and_seg_pass_validation(tmp_path, write_source, count):
    path = write_source(count)
    write_seg(tmp_path / "seg", path, build_result(path))
    assert list_validation_errors(path) == list_validation_errors(tmp_path / "seg") == []


@parametrize_writers
def test_missing_and_invalid_header_values_are_sanitized(tmp_path, write_source, write):
    absent = dict.fromkeys(["PatientID", "StudyID", "AccessionNumber", "ReferringPhysicianName"])
    dates = {"StudyDate": "1994.01.30", "StudyTime": "11:25:01", "PatientBirthDate": "00000000"}
    path = write_source(
        SpecificCharacterSet="ISO_IR 100", PatientName="Müller", PatientSex="U", **absent, **dates
    )
    write(tmp_path / "out", path, build_result(path))
    out = pydicom.dcmread(tmp_path / "out")
    assert [out.get(keyword) for keyword in dates] == ["19940130", "112501", ""]
    assert (out.PatientName, out.PatientSex, out.PatientID) == ("Müller", "", "")
    assert not list_validation_errors(tmp_path / "out")


@parametrize_writers
def test_reference_keeps_retired_sop_class(tmp_path, write_source, write):
    path = write_source(SOPClassUID="1.2.840.10008.5.1.4.1.1.3")
    write(tmp_path / "out", path, build_result(path))
    elements = pydicom.dcmread(tmp_path / "out").iterall()
    assert {e.value for e in elements if e.keyword == "ReferencedSOPClassUID"} == {
        "1.2.840.10008.5.1.4.1.1.3"
    }


def check_all_writers(directory, path):
    result = build_result(path)
    for write in WRITERS.values():
        write(directory / "out", path, result)
        assert not list_validation_errors(directory / "out")


def test_outputs_for_pydicom_example_pass_validation(tmp_path):
    check_all_writers(tmp_path, pydicom.examples.get_path("ybr_color"))


@pytest.mark.parametrize("name", ["philips-calipers", "philips-probe-in-air"])
def test_outputs_for_scanner_files_pass_validation(tmp_path, shared, name):
    check_all_writers(tmp_path, shared / f"loops/scanners/{name}.dcm")


@parametrize_writers
def test_invalid_input_raises_and_writes_no_file(tmp_path, write_source, write, monkeypatch):
    path, target = write_source(), tmp_path / "out"
    result, before = build_result(path), path.read_bytes()
    np.save(tmp_path / "loop.npy", et.read_cine(path).frames)
    with pytest.raises(InputError, match=r"loop\.npy: not a DICOM"):
        write(target, tmp_path / "loop.npy", result)
    with pytest.raises(InputError, match=r"\(4, 37, 41\).*\(3, 37, 41\)"):
        write(target, write_source(4), result)
    with pytest.raises(OutputError, match="is an input"):
        write(path, path, result)
    assert path.read_bytes() == before
    with pytest.raises(InputError, match="no StudyInstanceUID"):
        write(target, write_source(StudyInstanceUID=None), result)
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(OutputError, match=r"echotorch\[dicom\]"):
        write(target, path, result)
    assert not target.exists()


def test_sr_rejects_multiple_patients(tmp_path, write_source):
    views = [(path, build_result(path)) for path in (write_source(3), write_source(4, PatientID="other"))]
    with pytest.raises(InputError, match="one patient, but got 2 patients"):
        write_sr(tmp_path / "sr", views, biplane=False, **VALUES)


def get_numeric_items(container):
    return {
        get_code_value(item.ConceptNameCodeSequence): item for item in iter_content_items(container, "NUM")
    }


def get_children(node):
    return {get_code_value(item.ConceptNameCodeSequence): item for item in node.get("ContentSequence", ())}


def build_views(write_source, *names):
    paths = [write_source(count) for count in range(3, 3 + len(names))]
    return [(path, build_result(path, view=name)) for path, name in zip(paths, names, strict=True)]


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        (("2ch", "4ch"), ["79996-5", "80001-1", "79991-6", "130686"]),
        (("4ch",), ["79999-9", "80004-5", "79993-2", "130687"]),
        (("2ch",), ["79998-1", "80003-7", "79992-4", "130688"]),
        (("4ch", "3ch"), ["79999-9", "80004-5", "79993-2", "130686"]),
        (("3ch",), ["130689"]),
    ],
)
def test_echo_report_encodes_method_and_view_in_core_codes(tmp_path, write_source, views, expected):
    write_sr(
        tmp_path / "sr",
        build_views(write_source, *views),
        biplane=views == ("2ch", "4ch"),
        template=5300,
        **VALUES,
    )
    report = pydicom.dcmread(tmp_path / "sr")
    assert (report.SOPClassUID, get_code_value(report.ConceptNameCodeSequence)) == (
        "1.2.840.10008.5.1.4.1.1.88.72",
        "125200",
    )
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "5300"
    assert list(get_children(report))[-3:] == ["125301", "125302", "125303"]
    core = get_numeric_items(get_children(report)["125301"])
    assert list(core) == expected
    assert {item.MeasuredValueSequence[0].NumericValue for item in iter_content_items(report, "NUM")} == set(
        VALUES.values()
    )
    assert not any(list(iter_content_items(item, "CODE")) for item in core.values())
    assert not list_validation_errors(tmp_path / "sr")


def test_other_measures_are_post_coordinated(tmp_path, write_source):
    others = dict.fromkeys(GLOBAL_MEASURES, 39.0)
    write_sr(
        tmp_path / "sr",
        build_views(write_source, "4ch"),
        biplane=False,
        template=5300,
        others=others,
        **VALUES,
    )
    report = pydicom.dcmread(tmp_path / "sr")
    index = get_numeric_items(get_children(report)["125302"])["277381004"]
    # As in the example of PS3.17 CCCC.5, but for the single plane and its view.
    modifiers = {
        get_code_value(i.ConceptNameCodeSequence): get_code_value(i.ConceptCodeSequence)
        for i in iter_content_items(index, "CODE")
    }
    assert modifiers == {
        "125306": "125313", "363698007": "87878005", "125305": "44324008", "125307": "90096001",
        "370129005": "125208", "399264008": "399064001", "111031": FOUR_CHAMBER_CODE, "125308": "8277-6",
    }  # fmt: skip
    assert len(get_numeric_items(report)) == len(MEASURE_CODINGS)
    assert report.CodingSchemeIdentificationSequence[0].CodingSchemeDesignator == "99ECHOTORCH"
    assert not list_validation_errors(tmp_path / "sr")


@pytest.mark.parametrize("key", MEASURE_CODINGS)
def test_each_code_is_in_its_context_group(key):
    row = MEASURE_CODINGS[key]
    assert row.unit.lower() == GLOBAL_MEASURES[key].unit.lower()
    assert all(core in codes.cid12300 or core in codes.cid12309 for core in row.core.values())
    assert row.observed in codes.cid12302
    assert row.kind in codes.cid12303
    assert row.measured in codes.cid12304
    assert row.site in codes.cid12305


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Baseline", "128975004"),
        ("Pre exercise", "128975004"),
        ("Low dose", "432655005"),
        ("Peak stress", "434161005"),
        ("Post exercise recovery", "432554001"),
        ("Post exercise", "POST-EXERCISE"),
        ("Heart rate 120 bpm", "HEART-RATE-120-BPM"),
    ],
)
def test_stage_name_maps_to_standard_or_private_code(name, expected):
    assert get_stage_code(name).value == expected


@pytest.mark.parametrize("template", [1500, 5300])
def test_warnings_are_attached_to_affected_measures(tmp_path, write_source, template):
    (two, first), four = build_views(write_source, "2ch", "4ch")
    views = [(two, replace(first, notes=("the view is disputed",))), four]
    options = {"stage": "Heart rate 120 bpm", "strain_views": ["4ch"], "strain_method": "contour"}
    write_sr(
        tmp_path / "sr",
        views,
        biplane=True,
        template=template,
        warnings=["foreshortened"],
        **options,
        **VALUES,
    )
    *volumes, strain = (
        " ".join(text.TextValue for text in iter_content_items(item, "TEXT"))
        for item in iter_content_items(pydicom.dcmread(tmp_path / "sr"), "NUM")
    )
    assert [
        ("foreshortened" in text, "2CH: the view is disputed" in text) for text in (*volumes, strain)
    ] == [
        *[(True, True)] * 3,
        (True, False),
    ]
    assert not list_validation_errors(tmp_path / "sr")


def test_echo_report_keeps_source_time_zone(tmp_path, write_source):
    path = write_source(TimezoneOffsetFromUTC="-0330")
    WRITERS["echo"](tmp_path / "sr", path, build_result(path))
    assert pydicom.dcmread(tmp_path / "sr").TimezoneOffsetFromUTC == "-0330"


def test_stress_study_reports_contain_stage_code(tmp_path, model):
    for number, name in enumerate(["Rest", "Peak"], 1):
        data = pydicom.dcmread(pydicom.examples.get_path("ybr_color"))
        data.StageName, data.StageNumber, data.SOPInstanceUID = name, number, pydicom.uid.generate_uid()
        data.save_as(tmp_path / f"{number}.dcm")
    analysis = et.analyze([tmp_path / "1.dcm", tmp_path / "2.dcm"], model=model)
    write_dicom_report(tmp_path / "out", analysis)
    for number, (stage, expected) in enumerate(
        zip(analysis.stages, ["128975004", "434161005"], strict=True), 1
    ):
        measurement_report, echo = (
            pydicom.dcmread(tmp_path / f"out/stage{number}.{kind}.dcm") for kind in ("sr", "echo-sr")
        )
        for report in measurement_report, echo:
            stages = [
                i
                for i in iter_content_items(report, "CODE")
                if get_code_value(i.ConceptNameCodeSequence) == "18139-6"
            ]
            assert {get_code_value(item.ConceptCodeSequence) for item in stages} == {expected}
            assert stage.name in report.SeriesDescription
        fraction = (
            get_numeric_items(get_children(echo)["125310"])["79993-2"].MeasuredValueSequence[0].NumericValue
        )
        assert fraction == pytest.approx(stage.values["ejection_fraction"], abs=0.01)


def test_trimmed_loop_references_original_frame_numbers(tmp_path, write_source):
    path = write_source(8, StartTrim=3, StopTrim=6)
    for name, write in WRITERS.items():
        write(tmp_path / name, path, build_result(path))
        elements = pydicom.dcmread(tmp_path / name).iterall()
        actual = {n for e in elements if e.keyword == "ReferencedFrameNumber" for n in np.ravel(e.value)}
        assert actual == ({3, 4, 5, 6} if name == "seg" else {3, 6})


def test_zipped_source_with_wrong_frame_count_is_exported(tmp_path, model):
    data = pydicom.dcmread(pydicom.examples.get_path("ybr_color"))
    data.NumberOfFrames = 10
    with zipfile.ZipFile(tmp_path / "study.zip", "w") as archive, archive.open("DICOM/IM1", "w") as member:
        data.save_as(content := io.BytesIO())
        member.write(content.getvalue())
    names = write_dicom_report(tmp_path / "out", et.analyze(tmp_path / "study.zip", model=model))
    assert names == ["stage1-4ch.seg.dcm", "stage1.sr.dcm", "stage1.echo-sr.dcm"]
    assert pydicom.dcmread(tmp_path / "out" / names[0]).NumberOfFrames == 3 * 30


def test_atrium_is_third_segment(tmp_path, write_source):
    result = build_result(path := write_source(3))
    hinge = result.endocardium[:, :1, 1:]
    atrium = np.dstack([result.endocardium[..., 0], hinge + 0.3 * (hinge - result.endocardium[..., 1:])])
    write_seg(tmp_path / "seg", path, result := replace(result, atrium=atrium))
    seg = hd.seg.segread(tmp_path / "seg")
    labels = seg.get_pixels_by_source_frame(
        pydicom.dcmread(path).SOPInstanceUID, [1, 2, 3], combine_segments=True
    )
    assert set(labels.ravel()) == {0, 1, 2, 3}
    assert_array_equal(labels, result.masks(atrium=True))
    assert get_code_value(seg.SegmentSequence[2].SegmentedPropertyTypeCodeSequence) == "82471001"
    assert not list_validation_errors(tmp_path / "seg")


@pytest.mark.parametrize("template", [1500, 5300])
def test_interval_is_attached_to_ef_and_mapse_references_4ch_only(tmp_path, write_source, template):
    others = {"ejection_fraction_low": 51.6, "ejection_fraction_high": 68.4, "septal_mapse": 11.0}
    views = build_views(write_source, "2ch", "4ch")
    write_sr(tmp_path / "sr", views, biplane=True, template=template, others=others, **VALUES)
    actual = {
        item.MeasuredValueSequence[0].NumericValue: item
        for item in iter_content_items(pydicom.dcmread(tmp_path / "sr"), "NUM")
    }
    values_with_interval = [
        value
        for value, item in actual.items()
        if any("52 to 68" in t.TextValue for t in iter_content_items(item, "TEXT"))
    ]
    assert values_with_interval == [60]
    assert {TWO_CHAMBER_CODE, FOUR_CHAMBER_CODE} & {
        get_code_value(item.ConceptCodeSequence) for item in iter_content_items(actual[11], "CODE")
    } == {FOUR_CHAMBER_CODE}
    assert not list_validation_errors(tmp_path / "sr")
