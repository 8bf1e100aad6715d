"""Layouts as users have them. Every command reads the same samples and labels from each, or refuses it."""

import re

import pytest

from distgan.core.errors import UserError
from distgan.data.labels.columns import LabelChoice
from distgan.data.shards.inspection import inspect
from distgan.data.sources.registry import open_source
from tests.data.making import numbered, write_files, write_tar
from tests.data.readers import by_eval, by_inspect, by_pack, by_train, each, expected, files_of, readings

CAT, DOG = '{"label":"cat"}', '{"label":"dog"}'
PETS = each("cat/@/1.png dog/@/1.png", ("train", "test"))
DOMAINS = each("@/1.png", ("trainA", "trainB", "testA", "testB"))
READ = {
    "class folders": ("cat/1.png dog/1.png dog/deep/2.png", {}, "cat dog dog"),
    "captions in class folders": (each("@/1.png @/1.txt=hi", ("cat", "dog")), {}, "cat dog"),
    "splits inside classes": (PETS, {"split": "test"}, "- - cat dog"),
    "splits pooled on request": (PETS, {"split": "train+test"}, "cat dog cat dog"),
    "a split by another spelling": (each("@/a/1.png @/b/1.png", ("Training", "valid")), {"split": "val"}, "- - a b"),
    "splits at uneven depths": ("a/train/1.png b/x/train/1.png b/x/val/1.png", {"split": "train"}, "a b -"),
    "a copy of the set inside it": (
        each("@train/a/1.png @train/b/1.png", ("", "copy/")),
        {"split": "train"},
        "a b - -",
    ),
    "the vehicle in each split": (
        each("@/car/1.png @/train/1.png", ("train", "test")),
        {"split": "train"},
        "car train",
    ),
    "domains of a split": (DOMAINS, {"split": "train"}, "A B - -"),
    "one domain": (DOMAINS + " trainA/2.png", {"split": "trainA"}, ". - - - ."),
    "classes that sound like splits": (
        each("@/1.png", ("bullet_train", "test_tube", "train", "trainer", "valley")),
        {},
        "bullet_train test_tube train trainer valley",
    ),
    "valid and invalid": ("valid/1.png invalid/1.png", {}, "valid invalid"),
    "a class called test": ("a/1.png b/1.png test/1.png", {"condition": "class"}, "a b test"),
    "chunks with JSON": (each("0000@/0000@0001.jpg 0000@/0000@0001.json={}"), {}, ". . ."),
    "one chunk": (each("00000/00000000@.jpg"), {}, ". . ."),
    "chunks with labels": (f"00/00001.png 00/00001.json={CAT} 01/01001.png 01/01001.json={DOG}", {}, "cat dog"),
    "numbered classes": (each("0000@/00000_00001.png 0000@/00001_00000.png", "01"), {}, "00000 00000 00001 00001"),
    "masks": (each("@.jpg @.mask.png @.mask.json={} @.json={}", "01"), {}, ". - . -"),
    "masks by number": (each("000@.jpg 000@.1.png 000@.cls=@", "01"), {}, "0 - 1 -"),
    "a page in between": ("0001.png 0001.5.png 0002.png 0003.png", {}, ". . . ."),
    "masks of some": ("0.jpg 1.jpg 2.jpg 2.depth.png", {}, ". . . -"),
    "masks with labels": (each("@.image.png @.seg.png @.cls=@", "01"), {}, "0 - 1 -"),
    "masks by any name": (each("@.jpg @.hint.png @.hint.json={}", "01"), {}, ". - . -"),
    "masks after an underscore": (each("@/a.png @/a_mask.png", "xy"), {}, "x - y -"),
    "masks on request": (each("@.jpg @.mask.png @.cls=@", "01"), {"split": "mask.png"}, "- 0 - 1"),
    "mask folders": (each("@/images/1.png @/masks/1.png", "xy"), {}, "x - y -"),
    "mask folders on request": (each("images/@.png masks/@.png", "01"), {"split": "masks"}, "- . - ."),
    "images without thumbnails": (each("images/@.png thumbnails/@.png", "01"), {"split": "images"}, ". - . -"),
    "a class called mask": ("mask/1.png no_mask/1.png", {}, "mask no_mask"),
    "both views on request": (each("@.left.png @.right.png", "01"), {"split": "left.png+right.png"}, ". . . ."),
    "dots in names": ("cat.png cat.1.png cat.2.png dog.1.png dog.2.png", {}, ". . . . ."),
    "dotted keys": ("a.v1.png a.v1.cls=0 a.v2.png a.v2.cls=1 b.x.png b.x.cls=1", {}, "0 1 1"),
    "versions with a class each": (each("@.png @.cls=0 @.flip.png @.flip.cls=1", "01"), {}, "0 1 0 1"),
    "one stem by chance": ("1.jpg 1.png 2.jpg 3.png", {}, ". . . ."),
    "an id beside JSON": (f"0.png 0.id=500 0.json={CAT} 1.png 1.index=501 1.json={DOG}", {}, "cat dog"),
    "an id alone": (each("@.png @.id=50@"), {}, ". . ."),
    "JSON that agrees": (each('@/1.png @/1.json={"label":"@@"}', "ab"), {}, "a b"),
    "JSON on request": (f"a/1.png a/1.json={CAT} b/1.png b/1.json={CAT}", {"columns": ("label",)}, "cat cat"),
    "folders on request": (f"a/1.png a/1.json={CAT} b/1.png b/1.json={CAT}", {"columns": ("folder",)}, "a b"),
    "StyleGAN": ('00/a.png 01/b.png dataset.json={"labels":[["00/a.png",1],["01/b.png",0]]}', {}, "1 0"),
    "a class called extra": ("extra/1.png first/1.png query_log/1.png", {}, "extra first query_log"),
    "domains in small letters": (DOMAINS.lower(), {"split": "train"}, "a b - -"),
    "a name of two words": ("face.png face_mask.png wine.png 1.png 1_seg.png", {}, ". . . . -"),
    "a named class member": (each("@.input.png @.output.cls=@", "01"), {}, "0 1"),
    "boxes in JSON": ('0.png 0.json=[] 1.png 1.json=[{"x":1}] 2.png 2.json={"labels":[[1,2]]}', {}, ". . ."),
    "codes in JSON": (each('@.png @.json={"label":@}', ("1.1", "1.10")), {"condition": "class"}, "1.1 1.10"),
    "a packed set inside": ("a/1.png b/1.png out/sheet.png out/manifest.json={} out/index.bin=", {}, "a b"),
}


@pytest.mark.parametrize(("spec", "options", "classes"), READ.values(), ids=READ)
def test_every_command_reads_the_same(tmp_path, spec, options, classes):
    for read, path in readings(tmp_path, files_of(spec), options):
        assert read(path, **options) == expected(classes), f"{read.__name__} of {path.name}"


REFUSED = {
    "splits inside classes": (PETS, {}, "splits test, train.*--split train"),
    "splits without labels": (PETS, {"condition": "none"}, "splits test, train"),
    "splits as classes": ("train/1.png val/1.png", {"condition": "class"}, "splits train, val"),
    "domains": (DOMAINS, {}, "testA, testB, trainA, trainB"),
    "nnU-Net": (each("@/1.png", ("imagesTr", "imagesTs")), {}, "imagesTr, imagesTs"),
    "prefixed": ("seg_train/a/1.png seg_test/a/1.png seg_pred/1.png", {}, "seg_test, seg_train"),
    "train and extra": ("train/1.png extra/1.png", {}, "splits extra, train"),
    "a gallery": ("train/1.png query/1.png gallery/1.png", {}, "splits query, train"),
    "in Chinese": ("训练集/1.png 测试集/1.png", {}, "--split train"),
    "Pascal VOC": ("JPEGImages/1.png SegmentationClass/1.png", {}, "what goes with them"),
    "thumbnails": ("images/1.png thumbnails/1.png", {}, "what goes with them.*--split"),
    "with years": ("x/train2017/1.png x/val2017/1.png", {}, "train2017, val2017"),
    "camel case": ("TrainingSet/1.png TestData/1.png", {}, "TestData, TrainingSet"),
    "with cls members": (each("@/1.png @/1.cls=0", ("train", "val")), {}, "splits train, val"),
    "among classes": ("a/1.png b/1.png val/1.png", {}, "val among its folders.*--condition class"),
    "below the images": (each("@/1.png @/val/1.png", "ab"), {}, "val among its folders"),
    "beside the rest": ("train/a/1.png train/b/1.png extra/1.png", {"condition": "none"}, "--split train"),
    "two views": (each("@.left.png @.right.png"), {}, r"--split left\.png`.*--split left\.png\+right\.png"),
    "two formats": (each("@.jpg @.png"), {}, "--split jpg"),
    "two formats under one label": ("0.jpg 0.cls=0 1.jpg 1.png 1.cls=1", {}, "jpg, png for '1'"),
    "two sets of classes": (f"a/1.png a/1.json={CAT} b/1.png b/1.json={CAT}", {}, "folder` or .*label`"),
    "a misspelt split": (PETS, {"split": "train+tset"}, "no folder.*tset"),
    "nested JSON": (each("@.png @.json=" + "[" * 20_000), {}, r"0\.png has a `json` member that cannot be read"),
}


@pytest.mark.parametrize(("spec", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_every_command_refuses_the_same(tmp_path, spec, options, message):
    for read, path in readings(tmp_path, files_of(spec), options):
        with pytest.raises(UserError, match=message):
            read(path, **options)


@pytest.mark.parametrize(
    "spec",
    [
        "00000/000000001.jpg 00001/000010001.jpg",
        "00000/00001.png 01000/01001.png",
        "00000/img00000002.png 00001/img00000003.png",
        "3f/3f09c1.png a0/a0ffe2.png",
        "100APPLE/IMG_1.png 101APPLE/IMG_2.png",
        "images_part_1/a.png images_part_2/b.png",
    ],
)
def test_chunks_are_classes_only_on_request(tmp_path, spec):
    tops = " ".join(name.partition("/")[0] for name in spec.split())
    for read, path in readings(tmp_path, files_of(spec), {}):
        if read is by_eval:
            assert read(path) == expected(". .")
        else:
            with pytest.raises(UserError, match=f"{tops.replace(' ', ', ')}.* chunks.*none.*class"):
                read(path)
        assert read(path, condition="class") == expected(tops)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (each("@/a/1.png @/a/1.txt= @/b/1.png @/b/1.txt=", "xy"), "same classes inside"),
        ("a/abbey/1.png a/arch/1.png b/bar/1.png", "first letters"),
    ],
)
def test_doubtful_folders_are_not_packed_on_a_guess(tmp_path, spec, message):
    with pytest.raises(UserError, match=message):
        by_pack(write_files(tmp_path / "set", files_of(spec)))


def test_a_column_that_repeats_the_folders_of_pooled_splits(tmp_path):
    rows = "file,label,split\ntrain/1.png,a,train\nval/1.png,b,val\ntest/1.png,c,test\n"
    (table := tmp_path / "t.csv").write_text(rows)
    folder = write_files(tmp_path / "set", files_of("train/1.png val/1.png test/1.png"))
    assert by_pack(folder, labels=table, split="train+val") == expected("a b -")
    for skip in (False, True):
        with pytest.raises(UserError, match="splits test, train, val"):
            by_pack(folder, labels=table, skip_unmatched=skip)


def write_shards(folder, names, members=""):
    for number, name in enumerate(names):
        files = {f"{n}.png": numbered(2 * number + n) for n in (0, 1)}
        write_tar(folder / name, files | (files_of(each(members, "01")) if members else {}))
    return folder


@pytest.mark.parametrize(
    ("names", "members", "classes"),
    [
        (["cat.tar", "dog.tar"], "", "cat cat dog dog"),
        (["n01440764.tar", "n01443537.tar"], "", "n01440764 n01440764 n01443537 n01443537"),
        (["a.tar", "b.tar"], "@.txt=hi", ". . . ."),
        (["a.tar", "b.tar"], "@.cls=@", "0 1 0 1"),
        (["ffhq0.tar", "ffhq1.tar"], "", ". . . ."),
        (["train-0-of-2.tar", "train-1-of-2.tar"], "", ". . . ."),
    ],
)
def test_every_command_reads_the_same_from_several_tars(tmp_path, names, members, classes):
    folder = write_shards(tmp_path / "set", names, members)
    for read in (by_pack, by_eval, by_train, by_inspect):
        assert read(folder) == expected(classes), read.__name__
    assert by_eval(folder / "*.tar") == expected(classes)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["train-000.tar", "val-000.tar"], "*"),
        (["imagenet1k-train-0000.tar", "imagenet1k-validation-00.tar"], "*"),
        (["train.tar", "val.tar"], "*"),
        (["train/0.tar", "val/0.tar"], "*/*"),
    ],
)
def test_shards_of_two_splits_are_not_pooled(tmp_path, names, pattern):
    folder = write_shards(tmp_path / "set", names, "@.cls=@")
    for read in (by_pack, by_eval, by_train, by_inspect):
        with pytest.raises(UserError, match=r"different splits.*train.*val") as refusal:
            read(folder if read in (by_pack, by_eval) else folder / pattern)
    assert by_train(re.search(r"as in '(.*?)'", str(refusal.value))[1]) == expected("0 1")
    assert by_pack(folder, split="val") == by_eval(folder, split="val") == expected("- - 0 1")
    assert by_eval(folder, real=False, split="val") == expected("- - 0 1")
    assert by_pack(folder, split="train+val") == expected("0 1 0 1")
    assert by_train(f"{folder}/{{{','.join(names)}}}") == expected("0 1 0 1")


def test_pictures_beside_shards(tmp_path):
    folder = write_files(write_shards(tmp_path / "set", ["0.tar", "1.tar"]), {"contact-sheet.png": numbered(9)})
    assert by_pack(folder) == by_train(folder) == expected(". . . .")
    with pytest.raises(UserError, match=r"both tar files.*and images"):
        by_pack(write_files(folder, files_of(each("samples/@.png"))))


def test_what_is_passed_over_is_named(tmp_path):
    files = files_of(each("@/a/1.png @/a/1.mask.png @/b/1.png @/b/notes.md=", ("train", "val")))
    source = open_source(write_files(tmp_path, files), split="train")
    assert source.split == "train"
    assert re.fullmatch(
        r".*val/a, val/b.*\n.*train/a/1\.mask\.png.*\n.*train/b/notes\.md\.", "\n".join(source.left_out)
    )


def test_two_splits_of_one_archive_have_different_fingerprints(tmp_path):
    path = write_tar(tmp_path / "set.tar", files_of(PETS))
    assert open_source(path, split="train").fingerprint() != open_source(path, split="test").fingerprint()


def test_a_table_does_not_pool_splits(tmp_path):
    folder = write_files(tmp_path / "set", files_of(each("train/@.png test/@.png", "01")))
    table = tmp_path / "labels.csv"
    table.write_text("file,label\n" + each("train/@.png,a\ntest/@.png,b\n", "01"))
    for skip in (False, True):
        with pytest.raises(UserError, match="splits test, train"):
            by_pack(folder, labels=table, skip_unmatched=skip)
    assert by_pack(folder, labels=table, split="test") == expected("- b - b")
    table.write_text("file,label\n" + each("train/@.png,a\n", "01"))
    assert by_pack(folder, labels=table, skip_unmatched=True) == expected("a - a -")
    with pytest.raises(UserError, match="--skip-unmatched is for a label table"):
        by_pack(folder, split="train", skip_unmatched=True)


def test_a_nested_manifest_is_named(tmp_path):
    (tmp_path / "manifest.json").write_text('{"data": ' + "[" * 20_000 + "]" * 20_000 + "}")
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        inspect(str(tmp_path), LabelChoice())
