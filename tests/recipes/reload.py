"""Cases of `reload`. In most, the "model" is a file of answers, and the command copies it to {out}."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import torch

from kit import MISSING, PASSES, as_saved_on_windows, case, differs, save_st, step, with_folder, write_json

ROWS = [
    {"id": "007", "label": "chat, noir", "score": 0.5},
    {"id": "7", "label": "答案", "score": float("nan")},
    {"id": "q2", "label": 'قط "x"', "score": 0.125},
]
PLAIN = [{"id": f"q{i}", "label": label} for i, label in enumerate(["cat", "dog", "owl"])]
MEASURES = "q0,0.25,3.5\nq1,0.5,4.0\nq2,0.75,4.5\nq3,1.0,5.0\n"
HEADER = "id,mass,speed\n"
COPY = ["cp", "-R", "{model}", "{out}"]


def call(line, exit, verdict, command=COPY, **expected):
    """`line` is the expected file, the model and any flags."""
    expect, model, *flags = line.split()
    words = ["reload", "--expect", expect, "--model", model, "--work-dir", "work", *flags, "--", *command]
    return {**step("", exit, verdict, **expected), "args": words}


def same(line, rows=3, **expected):
    return call(line, 0, "identical", counts={"identical": rows}, **expected)


def different(line, *says, **expected):
    return call(line, 1, "different", says=list(says), **expected)


def error(line, *says, **expected):
    return call(line, 2, "error", says=list(says), **expected)


def shell(script):
    """A command in which $0 is the model and $1 the output folder."""
    return ["sh", "-c", script, "{model}", "{out}"]


def changed(rows, at, **fields):
    return [row | fields if i == at else row for i, row in enumerate(rows)]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def write(path, text, encoding="utf-8"):
    with_folder(path).write_bytes(text.encode(encoding))


def write_lines(path, rows):
    write(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with with_folder(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])


@case
def layouts():
    """Each layout of the same rows equals every other, and shows the one changed answer by its id."""
    writers = {
        "rows.json": write_json,
        "rows.jsonl": write_lines,
        "lines.json": write_lines,
        "list.jsonl": write_json,
        "rows.csv": write_csv,
        "rows.tsv": lambda path, rows: write_csv(path, rows, delimiter="\t"),
        "table.txt": write_csv,
        "columns.json": lambda path, rows: write_json(path, columns(rows)),
        "frame.json": lambda path, rows: write_json(path, {k: dict(enumerate(v)) for k, v in columns(rows).items()}),
        "keyed.json": lambda path, rows: write_json(path, {row["id"]: row for row in rows}),
        "wrapped.json": lambda path, rows: write_json(path, {"test_set": rows}),
        "rows.pkl": lambda path, rows: Path(path).write_bytes(pickle.dumps(rows)),
    }
    write_json("saved.json", ROWS)
    for name, save in writers.items():
        save(name, ROWS)
        save(f"bad-{name}", changed(ROWS, 1, label="other"))
        yield same(f"saved.json {name} --strict")
        yield same(f"{name} rows.csv --strict")
        yield different(f"{name} bad-{name}", '7: label was "答案", and is now "other"', entries={"7": differs()})


@case
def as_people_save_them():
    """A BOM, UTF-16, CRLF, semicolons, decimal commas, padding and blank lines change nothing."""
    write_json("saved.json", ROWS)
    write_json("windows.json", ROWS)
    as_saved_on_windows("windows.json")
    write("utf16.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS)), "utf-16")
    write("indented.json", "[\n      " + json.dumps(ROWS)[1:])
    write_csv("utf16.csv", ROWS, "utf-16", delimiter="\t")
    write_csv("quoted.csv", ROWS, "utf-8-sig", delimiter=";", quoting=csv.QUOTE_ALL)
    write(
        "excel.csv", 'sep=;\r\nID;label;score\r\n\r\n007;chat, noir;0,5\r\n7;答案;\r\n  \r\nq2;قط "x";0,125\r\n;;\r\n'
    )
    write("index.csv", ',id,label,score\n0,007,"chat, noir",0.5\n1,7,答案,\n2,q2,"قط ""x""",0.125\n')
    for name in ["windows.json", "utf16.jsonl", "indented.json", "utf16.csv", "quoted.csv", "excel.csv", "index.csv"]:
        yield same(f"{name} saved.json --strict")
    yield same("excel.csv quoted.csv --strict")
    write_json("plain.json", PLAIN)
    write("padded.csv", "id, label\nq0, cat\nq1, dog\nq2, owl\n")
    write("spaced.csv", "id,label\nq0, cat\nq1,dog\nq2,owl\n")
    yield same("plain.json padded.csv")
    yield different("plain.json spaced.csv", 'q0: label was "cat", and is now " cat"')


@case
def bare_answers():
    """Answers without names pair by position, or by their keys, with the one field of the other side."""
    labels = [row["label"] for row in PLAIN]
    write_json("list.json", labels)
    write_json("map.json", {row["id"]: row["label"] for row in PLAIN})
    write_csv("rows.csv", PLAIN)
    write("lines.txt", "cat\r\ndog\r\nowl", "utf-8-sig")
    write("gap.txt", "cat\n\ndog\nowl\n")
    write("moved.txt", "cat\ndog\n\nowl\n")
    write("short.txt", "cat\ndog\n")
    yield same("list.json lines.txt --strict")
    yield same("map.json rows.csv --strict")
    yield different("rows.csv lines.txt", "only one of the files has ids")
    yield different("rows.csv lines.txt --field label", "only one of the files has ids")
    yield same("rows.csv lines.txt --ignore id --strict")
    yield different("lines.txt short.txt", "missing from the output: row 3", entries={"row 3": MISSING})
    yield different("short.txt lines.txt", "only in the output: row 3")
    yield same("gap.txt gap.txt")
    for line in ("gap.txt moved.txt", "list.json gap.txt"):
        yield error(line, "blank lines")
    story = "[CLS] Once upon a time, in a land far away, there lived a model that was saved and loaded again, {}\n"
    write("story.txt", story.format("happily") + "The end, at last\n")
    write("other.txt", story.format("sadly") + "The end, at last\n")
    yield same("story.txt story.txt", 2)
    yield different("story.txt other.txt", 'row 1: prediction was "….*again, happily", and is now "….*again, sadly"')


@case
def ids():
    """Ids, and their order, must match. They are text: no digit is lost, and a leading zero counts."""
    write_json("saved.json", PLAIN)
    write_json("shuffled.json", PLAIN[::-1])
    write_json("renamed.json", changed(PLAIN, 1, id="q9"))
    write_json("twice.json", changed(PLAIN, 2, id="q0"))
    write_json("gap.json", [PLAIN[0], {"label": "dog"}])
    yield different("saved.json shuffled.json", "q0 came before q1", counts={"identical": 3})
    yield different("saved.json renamed.json", "missing from the output: q1", "only in the output: q9")
    yield error("twice.json saved.json", "twice.json has the duplicate id q0, in rows 1 and 3")
    yield error("saved.json twice.json", "duplicate id q0")
    yield same("saved.json twice.json --ignore id")
    yield error("saved.json gap.json", "row 2 .* no value for the id field")
    yield error("saved.json saved.json --id-field key", "`key`", "its fields: id, label")
    yield different("saved.json renamed.json --id-field label", 'dog: id was "q1"')
    big = [{"id": 2**power + 1, "label": 2**power + 1} for power in (53, 64, 200)]
    write_json("big.json", big)
    write_csv("big.csv", big)
    write_json("near.json", changed(big, 0, id=2**53))
    write_json("off.json", changed(big, 1, label=2**64))
    yield same("big.json big.csv")
    yield different("big.csv near.json", "missing from the output: 9007199254740993")
    yield different("big.csv off.json --rtol 0.1", "was 18446744073709551617")
    write("codes.csv", "id,label\n007,007\n")
    write("id.csv", "id,label\n7,007\n")
    write("label.csv", "id,label\n007,7\n")
    yield different("codes.csv id.csv", "missing from the output: 007")
    yield different("codes.csv label.csv --atol 1", '007: label was "007", and is now 7')


@case
def fields():
    """--field and --ignore reach nested answers, and never pass when they leave nothing to compare."""
    rows = [row | {"ms": 1, "spans": [{"tag": "A", "score": 0.5}]} for row in PLAIN]
    write_json("a.json", rows)
    write_json("b.json", changed(rows, 1, ms=2, spans=[{"score": 0.75, "tag": "A"}]))
    write_json("fewer.json", changed(rows, 1, spans=[]))
    write_json("only-ids.json", [{"id": 1}])
    yield different("a.json b.json", r"q1: ms was 1, and is now 2 \(and 1 more value\)")
    yield different("a.json b.json --ignore ms", "q1: spans.0.score was 0.5, and is now 0.75")
    yield same("a.json b.json --ignore ms --ignore spans.score --strict")
    yield same("a.json b.json --field id --field label --field spans.*.tag --strict")
    yield different("a.json fewer.json --field spans.tag", "q1: spans.0.tag was .A., and is now missing")
    yield same("a.json a.json --ignore typo", says=["'typo' matches no field"])
    yield error("a.json a.json --field label --field typo", "'typo' matches no field")
    for flags in ["--field typo", "--field id", "--ignore *", "--field ms --ignore ms"]:
        yield error(f"a.json a.json {flags}", "no answer was compared")
    yield error("only-ids.json only-ids.json", "no answer was compared")
    write_json("scores.json", {"accuracy": 0.9, "seconds": 3})
    write_json("later.json", {"accuracy": 0.9, "seconds": 4})
    yield different("scores.json later.json", "seconds: prediction was 3")
    yield same("scores.json later.json --ignore seconds --strict", 1)
    yield same("scores.json later.json --field accuracy --strict", 1)


@case
def metadata():
    """What stands beside the rows counts until it is left out, and cannot pass in their place."""
    write_json("a.json", {"model": "m", "time": 1.0, "predictions": PLAIN})
    write_json("b.json", {"predictions": PLAIN, "model": "m", "time": 2.0})
    write_json("bare.json", {"predictions": PLAIN})
    write_json("other-key.json", {"references": PLAIN})
    write_csv("rows.csv", PLAIN)
    yield different("a.json b.json", "beside the rows, time was 1.0, and is now 2.0")
    yield call("a.json b.json --atol 1", 0, "close")
    for flags in ["--ignore time", "--field label", "--field predictions", "--field predictions.label"]:
        yield same(f"a.json b.json {flags} --strict")
    yield error("a.json b.json --field model", "no answer was compared")
    yield different("a.json bare.json", "model was .m., and is now missing")
    yield different("bare.json other-key.json", "now under `references`")
    yield same("a.json rows.csv", says=["not compared.*model, time"])


@case
def numbers():
    """Tolerances reach every float, in lists and cells too, and never an integer, a NaN or a text."""
    rows = [{"id": "a", "class": 1, "text": "0.5", "logits": [1.0, -2.0]}]
    write_json("a.json", rows)
    write_csv("a.csv", rows)
    write_json("near.json", changed(rows, 0, logits=[1, -2.001]))
    write_csv("near.csv", changed(rows, 0, logits=np.array([1, -2.001])))
    yield same("a.json a.csv", 1)
    for pair in ["a.json near.json", "a.csv near.csv", "a.json near.csv"]:
        yield different(pair, "logits.1 was -2.0, and is now -2.001", "--atol 0.001")
        yield different(f"{pair} --rtol 4e-4", entries={"a": differs(mismatched=1, max_abs=0.001)})
        yield call(f"{pair} --rtol 6e-4", 0, "close")
    yield call("a.json near.json --atol 0.01 --require identical", 1, "close", codes=["require"])
    faults = {"class": 2, "text": "0.50", "logits": [1.0, float("nan")]}
    for field, value in faults.items():
        write_json(f"{field}.json", changed(rows, 0, **{field: value}))
        yield different(f"a.json {field}.json --atol 9", f"a: {field}", never_says=["smallest tolerance"])
    write_json("float.json", changed(rows, 0, **{"class": 1.0}))
    write_json("flag.json", changed(rows, 0, **{"class": True}))
    yield call("a.json float.json", 0, "equivalent")
    yield different("a.json flag.json", "class was 1, and is now true")
    write_json("nan.json", [float("nan"), None])
    yield error("nan.json nan.json", "every answer is NaN")


@case
def tensors():
    """Tensors are compared as tensors, with the first differing rows by id, and with text by their first axis."""
    saved = {"id": torch.tensor([10, 20, 30]), "logits": torch.randn(3, 2)}
    moved = saved | {"logits": saved["logits"] + torch.tensor([[0, 0], [0, 0.01], [0, 0]])}
    save_st(saved, "a.safetensors")
    torch.save(saved, "a.pt")
    np.savez("moved.npz", **{name: value.numpy() for name, value in moved.items()})
    write_lines("a.jsonl", [{"id": 10 * (i + 1), "logits": row} for i, row in enumerate(saved["logits"].tolist())])
    yield same("a.safetensors a.pt", 2)
    yield same("a.jsonl a.pt")
    yield different("a.pt moved.npz", "20: logits.1 was", entries={"logits": differs(first_index=[1, 1])})
    yield different("a.jsonl moved.npz", "20: logits.1 was")
    yield call("a.pt moved.npz --atol 0.02", 0, "close")
    yield error("a.pt moved.npz --ignore logits", "no answer was compared")
    save_st(saved | {"id": torch.tensor([10, 20, 10])}, "twice.safetensors")
    yield error("twice.safetensors twice.safetensors", "duplicate id 10, in rows 1 and 3")
    yield error("a.pt a.pt --id-field key", "nothing named `key`")
    logits = saved["logits"].numpy()
    np.save("logits.npy", logits)
    torch.save(saved["logits"], "logits.pt")
    np.savetxt("logits.txt", logits)
    write("short.csv", "".join(",".join(map(str, row)) + "\n" for row in logits))
    np.savetxt("rounded.txt", logits, "%.3f")
    yield same("logits.npy logits.pt", 1)
    yield same("logits.npy logits.txt")
    yield call("logits.npy short.csv", 0, "equivalent")
    yield different("logits.npy rounded.txt", "3 of 3 answers differ")


@case
def bad_files():
    """A file that holds no predictions gives no verdict, on either side, and the message names the cause."""
    write_json("good.json", PLAIN)
    files = {
        "nothing.json": ("", "empty"),
        "blank.txt": ("\ufeff\r\n \n", "empty"),
        "list.json": ("[]", "empty"),
        "object.json": ("{}", "empty"),
        "wrapper.json": ('{"model": "m", "predictions": []}', "empty"),
        "header.csv": ("id,label\n", "empty"),
        "cut.jsonl": ('{"id": 1, "label": 2}\n{"id": 2, "la', "not valid JSON.*line 2"),
        "ragged.csv": ("id,label\nq0,cat\nq1,a,b\n", "line 3"),
        "pointer.csv": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    }
    for name, (text, cause) in files.items():
        write(name, text)
        yield error(f"{name} {name}", f"{name}.*{cause}")
        yield error(f"good.json {name}", f"{name}.*{cause}")
    write("latin.csv", "id,label\n1,café\n", "latin-1")
    yield error("latin.csv good.json", "save it as UTF-8")
    yield error("absent.json good.json", "absent.json does not exist")
    yield error("good.json absent", "absent does not exist")


@case
def several_files():
    """Among the command's files, the one named like the expected file counts; a guess never does."""
    write_json("answers.json", PLAIN)
    write_json("saved.json", PLAIN)
    write_json("model/answers.json", changed(PLAIN, 0, label="other"))
    write_csv("model/good.csv", PLAIN)
    write_csv("logged/result.csv", PLAIN)
    write("logged/run.log", "done\n")
    yield different("answers.json model", "q0", "not the command's other files: model/good.csv")
    yield error("saved.json model", "model/answers.json, model/good.csv.*--saved")
    yield same("saved.json model --saved *.csv")
    yield error("saved.json model --saved *.txt", "--saved")
    yield same("saved.json logged")


@case
def commands():
    """A command that fails, hangs, writes nothing, or touches the expected file or the model, gives no verdict."""
    write_json("saved.json", PLAIN)
    write_json("model/answers.json", PLAIN)
    write_json("other.json", PLAIN[:1])
    line, copy = "saved.json model", 'cp "$0"/answers.json "$1"'
    yield same(line, command=shell(f"echo chatter; {copy}"), never_says=["kept", "chatter"], prints=["3 rows"])
    yield error(line, r"placeholder \{out\}", command=["true", "{model}"])
    yield error(line, r"placeholder \{model\}", command=["true", "{out}"])
    yield error(line, "wrote no file", "kept in", command=shell("true"))
    yield error(line, "out of memory", command=shell(f"{copy}; echo out of memory; exit 3"))
    yield error(f"{line} --timeout 0.2", "timed out", command=shell("sleep 50"))
    yield error(line, "link to the expected file", command=shell('ln -s "$PWD"/saved.json "$1"'))
    yield error(line, "given the expected file", command=["cp", "saved.json", "{model}/answers.json", "{out}"])
    yield error(line, "wrote over the expected file", command=shell(f"{copy}; sleep 0.05; cp $0/* saved.json"))
    yield error(line, "altered the model", command=shell(f'{copy}; echo >> "$0"/answers.json'))
    yield error(line, "altered the expected file", command=shell('cp other.json "$1"; cp other.json saved.json'))


@case
def many_rows():
    """Every row is counted and the last one is judged, though only the first thousand of a status are listed."""
    lines = [str(i % 7) for i in range(5000)]
    write("a.txt", "\n".join(lines))
    write("b.txt", "\n".join([*lines[:-1], "x"]))
    write("c.txt", "\n".join(lines[1:2001]))
    yield different("a.txt b.txt", "row 5000: ", counts={"compared": 5000, "identical": 4999, "different": 1})
    counts = {"different": 2000, "missing": 3000}
    yield different("a.txt c.txt", "row 20: ", "2994 more", counts=counts, never_says=["row 21: "])


@case
def receipts():
    """A receipt covers the model, in a known format or not, and the expected file."""
    write_json("saved.json", PLAIN)
    write_json("answers.json", PLAIN)
    write_json("other.json", PLAIN[:1])
    save_st({"weight": torch.ones(2)}, "known/model.safetensors")
    torch.save({"weight": torch.ones(2)}, "copy.pt")
    write("unknown/trees.txt", "tree 1\n")
    write("trees.ubj", "tree 1\n")
    command = shell('cp answers.json "$1"')
    for model, file in [("known", "known/model.safetensors"), ("unknown", "unknown/trees.txt"), ("trees.ubj",) * 2]:
        yield same(f"saved.json {model} --field label --receipt {model}.json", command=command)
        yield step(f"verify {model}.json --strict", 0, "sound")
        yield {"overwrite": "saved.json", "with": "other.json"}
        yield step(f"verify {model}.json", 1, "different", says=["saved.json"])
        yield {"overwrite": "saved.json", "with": "answers.json"}
        yield {"overwrite": file, "with": "other.json"}
        yield step(f"verify {model}.json", 1, "different", says=[file], never_says=["saved.json"])
    yield step("verify known.json copy.pt", 0, "sound")
    yield step("verify unknown.json copy.pt", 1, "different", says=["trees.txt is missing"])
    yield step("verify trees.ubj.json copy.pt", 2, "error", says=["no fingerprint"])
    yield different("other.json unknown --receipt failed.json", command=command, codes=["extra"])
    yield step("verify failed.json", 1, "different", says=["did not pass"])


@case
def lists_in_text():
    """Between two text files, brackets are part of the answer."""
    write("bare.txt", "1 2\n")
    write("list.txt", "[1, 2]\n")
    yield different("bare.txt list.txt", "row 1")


@case
def first_answer_is_no_header():
    """The two likeliest labels of each row, with no header: the first row changed, or its labels changed places."""
    for name, first in {"saved": "cat,dog", "changed": "cat,bird", "exchanged": "dog,cat"}.items():
        write(f"{name}.csv", f"{first}\ndog,dog\nbird,bird\n")
    yield call("saved.csv saved.csv", 0, PASSES)
    for name, code in {"changed": "answers", "exchanged": "header"}.items():
        yield call(f"saved.csv {name}.csv", [1, 2], None, codes=[code])


@case
def blank_answer_moved():
    """In a table of one column an empty answer is an empty line, and it moved to another row."""
    write("saved.csv", "answer\nyes\n\nno\nyes\n")
    write("moved.csv", "answer\nyes\nno\n\nyes\n")
    yield call("saved.csv saved.csv", 0, PASSES)
    yield error("saved.csv moved.csv", "blank lines")


@case
def every_answer_is_blank():
    """Ids beside empty cells hold no answer to compare; a few empty cells are answers like any other."""
    write("some.csv", "id,label\nq0,cat\nq1,\nq2,dog\n")
    write("none.csv", "id,label\nq0,\nq1,\nq2,\n")
    yield same("some.csv some.csv")
    yield different("some.csv none.csv", "q0")
    yield error("none.csv none.csv", "empty")


@case
def every_answer_is_nan():
    """Any two models that give only NaN agree, so that proves nothing; one NaN among numbers is an answer."""
    for name, scores in {"some": [0.5, np.nan, 2.0], "only": [np.nan] * 3}.items():
        write_json(f"{name}.json", [{"id": f"q{i}", "score": score} for i, score in enumerate(scores)])
    yield same("some.json some.json")
    yield error("only.json only.json", "NaN")


@case
def one_field_is_nan():
    """Real answers do not vouch for a field that is NaN in every row. It has to be left out by name."""
    rows = [row | {"score": np.nan} for row in PLAIN]
    for name, save in {"rows.json": write_json, "rows.csv": write_csv}.items():
        save(name, rows)
        yield error(f"{name} {name}", "score", "NaN", "--ignore")
        yield same(f"{name} {name} --ignore score", prints=["Proved: outputs", "--ignore score"])
    write_json("changed.json", changed(rows, 1, label="other"))
    yield different("rows.json changed.json", "q1: label")


@case
def tensors_of_nan():
    """A tensor that is NaN throughout proves nothing, alone or beside another; one NaN among numbers is an answer."""
    ids, only = {"id": torch.tensor([10, 20, 30])}, torch.full((3, 2), torch.nan)
    save_st(ids | {"logits": only}, "only.safetensors")
    np.save("only.npy", only.numpy())
    save_st(ids | {"logits": only, "pooled": torch.randn(3, 2)}, "beside.safetensors")
    save_st(ids | {"logits": torch.randn(3, 2).index_fill(0, torch.tensor(1), torch.nan)}, "some.safetensors")
    for name in ("only.safetensors", "only.npy", "beside.safetensors"):
        yield error(f"{name} {name}", "NaN")
    yield same("beside.safetensors beside.safetensors --ignore logits", 2)
    yield same("some.safetensors some.safetensors", 2)


def like_the_clean_table(head, header=HEADER, rows=MEASURES, culprit="q2: mass"):
    """A table under `head` gives the results of the same table under its header alone."""
    for name, top in {"clean": header, "saved": head}.items():
        for ending, value in {"": "0.75", "-near": "0.7501", "-wrong": "0.9"}.items():
            write(f"{name}{ending}.csv", top + rows.replace("0.75", value))
        yield call(f"{name}.csv {name}-near.csv --atol 0.001", 0, "close", counts={"compared": 4})
        yield different(f"{name}.csv {name}-wrong.csv", culprit, counts={"compared": 4, "different": 1})
    for name in ("saved", "clean"):
        yield same(f"saved.csv {name}.csv", 4)


@case
def title_row_above_the_header():
    """A title above the header changes no result."""
    yield from like_the_clean_table("Predictions on the validation set\n" + HEADER)


@case
def title_with_a_comma():
    """A comma in a title does not make it the header."""
    yield from like_the_clean_table("Predictions, validation set\n" + HEADER)


@case
def title_padded_by_a_spreadsheet():
    """A spreadsheet pads the title with empty cells to the table's width."""
    yield from like_the_clean_table("Title,,\n" + HEADER)


@case
def title_above_a_header_without_ids():
    """The header is found under a title though no column is an id, and the rows pair by position."""
    header, rows = "mass,speed\n", "0.25,3.5\n0.5,4.0\n0.75,4.5\n1.0,5.0\n"
    yield from like_the_clean_table("Predictions on the validation set\n" + header, header, rows, "row 3: mass")


@case
def headers_as_people_type_them():
    """Headings over groups of columns, and a dash for no unit, change no result."""
    yield from like_the_clean_table("Row,,Measured\n" + HEADER + ",-,-\n")
    write("capitals.csv", HEADER.upper() + MEASURES)
    yield same("clean.csv capitals.csv", 4)


@case
def units_row_below_the_header():
    """A row of units is no answer, and changes no result unless the units themselves differ."""
    yield from like_the_clean_table(HEADER + ",kg,m/s\n")
    write("grams.csv", HEADER + ",g,m/s\n" + MEASURES)
    yield call("saved.csv grams.csv", [1, 2], None, codes=["units"])
