"""Write the format 1 fixtures. Run this only with the released commit, 7c32b38, installed.

    cd tests && RELEASED_PYTHON -m golden.write_fixtures

It refuses any other commit, and skips each fixture that exists: a fixture is never regenerated. Each directory has

    fit.h5         a finished fit or, in `stopped-*`, a run interrupted between two checkpoints
    ratings.*      the simulated input
    new.csv        rows with seen and unseen ids, for `predict` and `score`; only for a finished fit
    expected.json  the released commit's outputs after `load` or, in `stopped-*`, after `resume`

Private names of that commit are patched for two things that have no public option: storing the input's path as a
relative one, and interrupting a run at a given sweep.
"""

import json
import shutil
import subprocess
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import distributed
import numpy as np
import polars as pl

import fastrater as fr
from golden import snapshots

RELEASED_COMMIT = "7c32b38"
MCMC = {"method": "mcmc", "chains": 2, "warmup": 40, "draws": 8}
STOPPED_MCMC = MCMC | {"draws": 12}
STORED_DRAW_COUNT = 8

SPECIFICATION_HEADER = """Title = Simulated essays
Facets = 3
Positive = 1
Noncenter = 1
Umean = 100, 5
Models = ?,#,?,R4K
Labels =
1, Examinees
1-16
*
2, Judges, A
1 = Ann, 101.5
2 = "Bo, Jr"
3 = Zoë
*
3, Criteria
1-4
*
Data =
"""


def simulate_ratings(model="mfrm", **options):
    """Return a frame with integer ids, without the first person's and some other ratings on the last item."""
    options = {"persons": 16, "items": 4, "raters": 3, "categories": 4, "seed": 1} | options
    frame = fr.simulate(model, **options).frame().cast(pl.Int64)
    return frame.filter(~((pl.col("person") % 4).is_in([1, 2]) & (pl.col("item") == pl.col("item").max())))


def simulate_preferences(model):
    """Return sparse person-item ratings without raters."""
    options = {"rank": 2} if "svd" in model else {}
    return simulate_ratings(model, persons=24, items=12, items_each=9, raters=0, **options)


def build_cases():
    """Return {fixture name: (ratings frame, keywords of `fr.fit`)}."""
    person = pl.col("person")
    item = pl.col("item")
    rater = pl.col("rater")
    score = pl.col("score")
    ratings = simulate_ratings()
    weighted = ratings.with_columns(weight=(pl.int_range(pl.len()) % 5) / 2)
    short_scale = ratings.with_columns(score=pl.when(item == 1).then(score.clip(upper_bound=3)).otherwise(score))
    unlinked = simulate_ratings(raters=4).filter((person <= 8) == (rater <= 2))
    extreme = ratings.with_columns(score=pl.when(person == 3).then(4).otherwise(score))
    unused_category = extreme.with_columns(score=score.replace(4, 5))
    with_day = ratings.with_columns(day=(person + rater) % 2)
    labelled = ratings.with_columns(score=score.replace_strict({1: "poor", 2: "fair", 3: "good", 4: "great"}))
    half_points = ratings.with_columns(score=score / 2, person=pl.format("00{}", person))
    hierarchical = simulate_ratings("hrm", persons=12, items=3)
    anchors = {"rater": {"1": 53.0}, "thresholds": {2: -11.0, 3: 1.0, 4: 10.0}}
    units = {"umean": 50, "uscale": 10}
    em = {"method": "em"}
    jmle = {"method": "jmle"}

    cases = {
        "mfrm-mcmc-anchors-units-cut": (ratings, MCMC | units | {"anchors": anchors, "cut": 2.5}),
        "full-mcmc-short-scale": (short_scale, MCMC | {"model": "full", "item_top": {"1": 3}}),
        "uto2016-mcmc-paper": (ratings, MCMC | {"model": "uto2016", "convention": "paper"}),
        "custom-mcmc-failure-weights": (weighted, MCMC | {"link": "failure", "slope": "rater", "weight": "weight"}),
        "custom-em-success-interaction": (
            with_day,
            em | {"link": "success", "location": "person - item - rater - rater:day", "slope": "1", "facet": "day"},
        ),
        "ueno2008-em-wide-labels": (
            labelled,
            em | {"model": "ueno2008", "wide": "item", "scale": "poor,fair,good,great"},
        ),
        "gmfrm-em-anchored-on-fit": (half_points, em | {"model": "gmfrm", "anchor_on": "item", "cut": 1.25}),
        "mfrm-em-unlinked": (unlinked, em),
        "rasch-em-flat-priors": (
            simulate_ratings("rasch", persons=24, items=6, raters=0, categories=2),
            em | {"model": "rasch", "flat_priors": True},
        ),
        "mfrm-jmle-extreme-unused": (unused_category, jmle | {"unused": "keep", "noncenter": "rater", "cut": 2.5}),
        "specification-jmle": (ratings, {}),
        "sharded-mfrm-em": (weighted, em | units | {"weight": "weight", "anchors": anchors, "cut": 2.5}),
        "sharded-rasch-svd-em": (simulate_preferences("rasch-svd"), em | {"model": "rasch-svd", "rank": 2}),
        "hrm-mcmc": (hierarchical, MCMC | {"model": "hrm"}),
        "hrm-em": (hierarchical, em | {"model": "hrm"}),
        "rasch-svd-em-paper": (ratings, em | {"model": "rasch-svd", "rank": 2, "convention": "paper"}),
        "stopped-full": (ratings, STOPPED_MCMC | {"model": "full"}),
        "stopped-mfrm-in-warmup": (ratings, MCMC | units | {"draws": 40, "anchors": anchors, "cut": 2.5}),
        "stopped-hrm": (hierarchical, STOPPED_MCMC | {"model": "hrm"}),
    }
    for model in ("rasch-svd", "svd", "boltzmann", "knn", "knn-person"):
        preferences = simulate_preferences(model)
        options = {"model": model} | ({"rank": 2} if "svd" in model else {})
        cases[f"{model}-em"] = (preferences, options | em)
        if not model.startswith("knn"):
            cases[f"{model}-mcmc"] = (preferences, options | MCMC)
            cases[f"stopped-{model}"] = (preferences, options | STOPPED_MCMC)
    return cases


def write_input(name, frame, options):
    """Write the ratings in the case's input format, and return the file's relative path."""
    if name.startswith("sharded"):
        frame.write_parquet("ratings.parquet")
        return "ratings.parquet"
    if name.startswith("specification"):
        lines = (f"{row['person']},{row['rater']},{row['item']},{row['score']}\n" for row in frame.to_dicts())
        Path("ratings.txt").write_text(SPECIFICATION_HEADER + "".join(lines), encoding="utf-8")
        return "ratings.txt"
    if "wide" in options:
        frame = frame.pivot("item", values="score")
    frame.write_csv("ratings.csv")
    return "ratings.csv"


def write_new_ratings(name, frame):
    """Write 10 rows with seen ids, then 2 rows for each facet with its id unseen, then 2 with all ids unseen."""
    if name.startswith("specification"):
        frame = frame.with_columns(pl.col("rater").replace_strict({1: "Ann", 2: "Bo, Jr", 3: "Zoë"}))
    frame = frame.cast(pl.String)
    facet_names = [column for column in frame.columns if column not in ("score", "weight")]
    seen = frame.gather_every(len(frame) // 10).head(10)
    unseen_id = pl.lit(snapshots.UNSEEN_ID)
    parts = [seen, *(seen.tail(2).with_columns(unseen_id.alias(facet)) for facet in facet_names)]
    parts.append(seen.head(2).with_columns(unseen_id.alias(facet) for facet in facet_names))
    pl.concat(parts).write_csv("new.csv")


@contextmanager
def use_relative_source_path():
    """Keep `reading.source` as given. The released commit stores it as an absolute path."""
    from fastrater.fitting.posing import reading_record

    def build_record(source, reading):
        return reading_record(source, reading) | ({"source": source} if isinstance(source, str) else {})

    with patch("fastrater.fitting.run.reading_record", build_record):
        yield


@contextmanager
def interrupt_after(sweep_count):
    """Commit after every sweep, and raise KeyboardInterrupt once `sweep_count` sweeps are committed."""
    from fastrater.storage.chains import ChainFile

    commit = ChainFile.commit

    def commit_or_interrupt(file, *arguments):
        if file.sweeps >= sweep_count:
            raise KeyboardInterrupt
        commit(file, *arguments)

    with (
        patch("fastrater.estimators.mcmc.run._WORK_A_BATCH", 1),
        patch.object(ChainFile, "commit", commit_or_interrupt),
        suppress(KeyboardInterrupt),
    ):
        yield


@contextmanager
def start_loopback_cluster():
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def write_finished_fit(name, frame, source, options):
    """Write fit.h5 and new.csv, and return the outputs of the loaded fit."""
    if "anchor_on" in options:
        options = options | {"anchors": fr.fit(frame.gather_every(2), options["model"], method="em")}
    has_ratings = not name.startswith("sharded")
    if has_ratings:
        fr.fit(source, out="output", **options)
    else:
        with start_loopback_cluster() as client:
            fr.fit(source, out="output", scheduler=client, **options)
    shutil.copyfile("output/fit.h5", "fit.h5")
    write_new_ratings(name, frame)

    fit = fr.load("fit.h5")
    return {
        "run": snapshots.get_run_attributes(fit),
        "tables": snapshots.compute_tables(fit),
        "bridges": snapshots.serialize_table(fit.bridges()),
        "statistics": snapshots.compute_statistics(fit, frame.columns) if has_ratings else None,
        "predictions": snapshots.compute_predictions(fit, "new.csv", has_ratings),
        "draws": snapshots.compute_draw_digests(fit, snapshots.list_posterior_variables("fit.h5")),
    }


def write_stopped_run(name, source, options):
    """Write the fit.h5 of an interrupted run, and return the outputs of a resumed copy."""
    stored_draw_count = 0 if name.endswith("in-warmup") else STORED_DRAW_COUNT
    with interrupt_after(options["warmup"] + stored_draw_count if stored_draw_count else options["warmup"] - 5):
        fr.fit(source, out="output", **options)
    shutil.copyfile("output/fit.h5", "fit.h5")

    fit = fr.resume("output")
    return {
        "stored_draw_count": stored_draw_count,
        "run": snapshots.get_run_attributes(fit),
        "tables": snapshots.compute_tables(fit),
        "draws": snapshots.compute_draw_digests(fit, snapshots.list_posterior_variables("fit.h5")),
        "next_person_draw": fit.draws("person")[:, stored_draw_count].tolist(),
    }


def round_floats(value):
    """Round every float to 7 significant digits, about the precision of float32."""
    if isinstance(value, dict):
        return {key: round_floats(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [round_floats(entry) for entry in value]
    return float(f"{value:.7g}") if isinstance(value, float | np.floating) else value


def check_released_commit():
    """Exit unless `fastrater` is imported from an unmodified checkout of RELEASED_COMMIT."""
    package_directory = Path(fr.__file__).parent
    command = ["git", "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
    commit = subprocess.run(command, cwd=package_directory, capture_output=True, text=True).stdout.strip()
    if commit != RELEASED_COMMIT:
        raise SystemExit(f"fastrater must be an editable install of {RELEASED_COMMIT}, but its commit is '{commit}'.")


def main():
    check_released_commit()
    for name, (frame, options) in build_cases().items():
        output_directory = snapshots.FIXTURE_DIRECTORY / name
        if output_directory.exists():
            continue
        with tempfile.TemporaryDirectory() as directory, chdir(directory), use_relative_source_path():
            source = write_input(name, frame, options)
            if name.startswith("stopped"):
                expected = write_stopped_run(name, source, options)
            else:
                expected = write_finished_fit(name, frame, source, options)
            Path("expected.json").write_text(json.dumps(round_floats(expected), separators=(",", ":")) + "\n")
            shutil.copytree(".", output_directory, ignore=shutil.ignore_patterns("output"))
        output_directory.chmod(0o755)
        print(name, flush=True)


if __name__ == "__main__":
    main()
