"""`occ codes`. Modules that load torch are imported inside functions, to keep `--help` fast."""

import argparse
import json
from pathlib import Path
from typing import Any

import occ_lightning
from occ_lightning.cli.charts import parse_chart_path, save_chart
from occ_lightning.cli.lists import normalize_list_arguments
from occ_lightning.cli.parser import Parser, UsageError, replace_names_with_flags
from occ_lightning.outputs import validate_output_path

# `occ_lightning` lazily imports these two classes, and `training`, on first access.
type ModelAndData = tuple[occ_lightning.CodeClassifier, occ_lightning.ClassificationDataModule]

_LEARNED_CODE = "learnt"
_MAX_PRINTED_BITS = 2**16
_EXAMPLES = """examples:
  occ codes 10                                     compare the codes for 10 classes
  occ codes 10 --codebook hadamard --plot h.png    print one, and draw it
  occ codes --ckpt_path best --codebook max_distance --num_outputs 64 --assign means --save c.csv
  occ codes --ckpt_path best --codebook learnt --num_outputs 64 --save c.csv"""


def run(name: str, description: str, arguments: list[str]) -> None:
    options = _create_parser(name, description).parse_args(
        normalize_list_arguments(arguments, ["--classes"])
    )
    _validate_options(options)
    if options.codebook is None:
        _list_codes(options)
        return
    codebook = _resolve_codebook(options)
    if options.plot:
        from matplotlib.figure import Figure

        from occ_lightning.codes.plot import draw_codebook

        draw_codebook(codebook, (figure := Figure(layout="constrained")).add_subplot())
        save_chart(figure, options.plot)
    if options.save:
        codebook.to_csv(options.save)
    elif codebook.num_classes * codebook.num_outputs > _MAX_PRINTED_BITS:
        print("There are too many bits to print; write them with --save FILE.")
    else:
        labels = codebook.class_names or [str(index) for index in range(codebook.num_classes)]
        width = max(map(len, labels))
        for label, codeword in zip(labels, codebook.matrix.int().tolist(), strict=True):
            print(f"{label:>{width}}  {''.join(map(str, codeword))}")
    print(
        f"{codebook.name}: {codebook.num_classes:,} classes on {codebook.num_outputs:,} outputs, "
        f"minimum distance {codebook.min_distance}."
    )
    for path in filter(None, (options.plot, options.save)):
        print(f"Wrote {path}.")


def _validate_options(options: argparse.Namespace) -> None:
    if options.codebook is None:
        for name in "save", "plot", "assign", "similarity":
            if getattr(options, name):
                raise UsageError(f"--{name} requires --codebook")
    if (options.assign or options.codebook == _LEARNED_CODE) and not options.ckpt_path:
        raise UsageError("--assign and --codebook learnt require a trained model; pass --ckpt_path")
    if options.source and not options.ckpt_path:
        raise UsageError("--data.source overrides a checkpoint's data path; pass --ckpt_path")
    if options.classes and options.ckpt_path:
        raise UsageError("--ckpt_path already defines the classes; omit --classes")
    if options.classes and "" in options.classes:
        raise UsageError(f"--classes has an empty name in {options.classes}; remove extra commas")
    if options.plot and options.save and options.save.resolve() == options.plot.resolve():
        raise UsageError(f"--save and --plot name the same file, {options.plot}")
    _validate_output_paths(options, options.codebook, options.similarity, options.source)


def _validate_output_paths(options: argparse.Namespace, *inputs: object) -> None:
    for name in "plot", "save":
        if path := getattr(options, name):
            validate_output_path(name, path, "codes", overwrite=options.overwrite, inputs=inputs)


def _list_codes(options: argparse.Namespace) -> None:
    from occ_lightning.codes.survey import summarize_codes
    from occ_lightning.codes.validation import validate_class_count

    class_names = (
        _load_checkpoint(options)[0].spec.class_names if options.ckpt_path else options.classes
    )
    class_count = validate_class_count(_resolve_class_count(options, class_names))
    print(f"{class_count:,} classes\n{'codebook':<16}{'outputs':>10}  distance  bound  corrects")
    for name, output_count, distance, bound in summarize_codes(
        class_count, options.num_outputs, options.seed
    ):
        print(
            f"{name:<16}{output_count:>10,}{distance:>10}{bound:>7}{(distance - 1) // 2:>10}",
            flush=True,
        )
    print(
        "distance: the fewest outputs in which two codewords differ",
        "bound:    no code with so many outputs has a greater distance",
        "corrects: how many wrong bits still leave the right codeword nearest",
        sep="\n",
    )


def _resolve_codebook(options: argparse.Namespace) -> occ_lightning.Codebook:
    from occ_lightning.codes.class_tables import read_similarity

    trained = _load_checkpoint(options) if options.ckpt_path else None
    similarity = read_similarity(options.similarity) if options.similarity else None
    class_names = trained[0].spec.class_names if trained else options.classes
    if similarity is not None:
        class_names = class_names or list(similarity.index)
    codebook = _create_codebook(options, class_names, trained)
    if options.assign and trained:
        similarity = occ_lightning.training.class_similarity(*trained, options.assign)
    if similarity is None:
        return codebook
    assigned = codebook.assigned(similarity, seed=options.seed)
    changed_count = (
        0 if assigned == codebook else int((assigned.matrix != codebook.matrix).any(1).sum())
    )
    print(
        f"Reassigned the codewords of {changed_count:,} classes."
        if changed_count
        else "No reassignment improves on the original order."
    )
    return assigned


def _create_codebook(
    options: argparse.Namespace, class_names: Any, trained: ModelAndData | None
) -> occ_lightning.Codebook:
    from occ_lightning.codes import Codebook, is_codebook_file, validate_code_name

    name, num_outputs, seed = options.codebook, options.num_outputs, options.seed
    if name != _LEARNED_CODE and is_codebook_file(name):
        codebook = Codebook.from_file(name)
        codebook = codebook.for_classes(class_names) if class_names else codebook
        codebook.validate_num_outputs(num_outputs)
        # Raises if the argument `M` differs from the codebook's class count.
        _resolve_class_count(options, codebook.class_names)
        return codebook
    name, class_count = validate_code_name(name), _resolve_class_count(options, class_names)
    if trained and name == _LEARNED_CODE:
        model = trained[0]
        if (
            model.hparams["bits"] == model.codebook.num_outputs
            and num_outputs in (None, model.hparams["bits"])
            and not model.codebook.is_one_hot
        ):
            return Codebook(model.codebook.matrix, class_names).with_name(name)
        if model.spec.unseen:
            raise UsageError(
                "--codebook learnt requires training rows for every class, but "
                f"{len(model.spec.unseen)} classes of {options.ckpt_path} have no training rows"
            )
        return Codebook.from_features(
            occ_lightning.training.class_means(*trained), num_outputs, class_names, seed=seed
        )
    if trained and name == "ordinal" and not trained[0].spec.is_ordered:
        raise UsageError(
            f"--codebook ordinal requires ordered classes, but {options.ckpt_path} stores no "
            "order; pass --classes in ascending order instead of --ckpt_path"
        )
    return Codebook.named(name, class_count, class_names, num_outputs=num_outputs, seed=seed)  # type: ignore[arg-type]


def _load_checkpoint(options: argparse.Namespace) -> ModelAndData:
    from occ_lightning.training.run_directory import DEFAULT_ROOT, find_checkpoint

    path, note = find_checkpoint(options.ckpt_path, Path(DEFAULT_ROOT))
    print(replace_names_with_flags(note) or f"The model is {path}.")
    model, data = occ_lightning.training.load(
        path, data_options={"source": options.source} if options.source else {}
    )
    _validate_output_paths(options, path, *data.config.sources)
    return model, data


def _resolve_class_count(options: argparse.Namespace, class_names: Any) -> int:
    if not class_names and options.class_count is None:
        raise UsageError("pass the number of classes, as in occ codes 10, or --classes")
    if class_names and options.class_count not in (None, len(class_names)):
        raise UsageError(
            f"the number of classes is {options.class_count}, but {len(class_names)} classes "
            "are named"
        )
    return int(len(class_names) if class_names else options.class_count)


def _create_parser(name: str, description: str) -> Parser:
    parser = Parser(
        prog=f"occ {name}",
        description=description,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("class_count", type=int, nargs="?", metavar="M", help="the number of classes")
    add(
        "--classes",
        type=json.loads,
        metavar="A,B,...",
        help="the class names, as in the data; by default they are numbered from 0",
    )
    add(
        "--codebook",
        metavar="CODE",
        help=f"show one code: a listed name, a CSV file, or {_LEARNED_CODE} (from --ckpt_path)",
    )
    add(
        "--num_outputs",
        type=int,
        metavar="K",
        help=f"the codeword length of max_distance or {_LEARNED_CODE}",
    )
    add("--seed", type=int, default=0, help="the seed of the searches; default: 0")
    add("--save", type=Path, metavar="FILE", help="write the CSV file that --model.codebook reads")
    add("--overwrite", action="store_true", help="let --save and --plot replace files")
    add(
        "--plot", type=parse_chart_path, metavar="FILE", help="draw the code, as .png, .svg or .pdf"
    )
    group = parser.add_argument_group("assigning nearby codewords to similar classes")
    group.add_argument(
        "--ckpt_path",
        metavar="FILE",
        help="a checkpoint, a run directory, or best for the newest run's",
    )
    group.add_argument(
        "--data.source", dest="source", metavar="PATH", help="its training data, if that has moved"
    )
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--assign",
        metavar="{means,confusion}",
        help="use that model's mean features on training rows, or its confusion on validation rows",
    )
    add(
        "--similarity",
        type=Path,
        metavar="FILE",
        help="use a CSV similarity matrix, with a named row and column for each class",
    )
    return parser
