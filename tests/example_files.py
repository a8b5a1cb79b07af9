"""Small simulated files and variables that the manual's examples assume to exist."""

from pathlib import Path

import numpy as np
import polars as pl

import fastrater as fr

SPECIFICATION = """Title = Speaking
Facets = 3
Positive = 1
Noncenter = 1
Models = ?,?,?,R5
Labels =
1, Speakers
1-50
*
2, Criteria
1-3
*
3, Raters
1-3
*
Data =
"""


def write_example_files(text):
    """Write the files that `text` names to the working directory, and return the variables of its examples."""
    essays = fr.simulate(persons=50, items=3, raters=3).frame()
    essays = essays.with_columns(day=np.random.default_rng(0).integers(1, 4, len(essays)))
    for name in ("essays", "2026", "ratings", "pairs", "newcomers"):
        essays.write_csv(f"{name}.csv")
    for name, write_files in WRITERS_BY_KEYWORD.items():
        if name in text:
            write_files(essays)
    arrays = {name: essays[column].to_numpy() for name, column in {"u": "person", "i": "item", "r": "score"}.items()}
    return dict.fromkeys(["ratings", "new", "newcomers"], fr.read(essays)) | arrays | {"frame": essays}


def write_earlier_year(essays):
    fr.fit(essays, method="em", out="2025")
    pl.DataFrame({"facet": ["rater"], "id": ["1"], "measure": [0.4]}).write_csv("anchors.csv")


def write_speaking_test(essays):
    language = (pl.col("person").cast(int) % 2).replace_strict({0: "French", 1: "Korean"})
    essays = essays.drop("day")
    Path("speaking.txt").write_text(SPECIFICATION + essays.write_csv(include_header=False))
    essays.select("person", language=language).unique().write_csv("speakers.csv")
    essays.with_columns(language=language).write_csv("speaking.csv")
    fr.fit("speaking.csv", method="em", out="speaking-fit")


def write_exam_board(_):
    ratings = fr.simulate(persons=80, items=8, raters=4, categories=19, design="person-pair").frame()
    task = pl.col("item").cast(int) - 1
    band = ((pl.col("score") - 1) / 2).cast(str)
    band = pl.when(pl.int_range(pl.len()) % 100 == 0).then(pl.lit("ABS")).otherwise(band)
    ratings = ratings.select(Candidate="person", Essay=task // 4, Criterion=task % 4, Marker="rater", Band=band)
    ratings.write_csv("2025.csv")
    ratings.write_excel("2026.xlsx")
    ratings.head(32).write_csv("late.csv")


def write_leaderboard(_):
    ratings = fr.simulate(persons=8, items=30, raters=3).frame()
    task = pl.col("item").cast(int) - 1
    ratings.select("score", system="person", prompt=task // 3, criterion=task % 3, judge="rater").write_parquet(
        "judged.parquet"
    )


def write_movie_ratings(_):
    ratings = fr.simulate("rasch-svd", persons=150, items=40, raters=0, items_each=20, rank=2).frame().cast(pl.Int64)
    held_out = pl.int_range(pl.len()) % 10 == 0
    for directory in map(Path, ("netflix", "download")):
        directory.mkdir()
        _write_by_movie(ratings, "{person},{score},2005-09-06", directory / "combined_data_1.txt")
        _write_by_movie(ratings.filter(held_out), "{person}", directory / "probe.txt")
        _write_by_movie(ratings.filter(held_out), "{person},2005-12-19", directory / "qualifying.txt")
    Path("ml-100k").mkdir()
    for name, rows in [("u1.base", ~held_out), ("u1.test", held_out)]:
        ratings.filter(rows).with_columns(time=881250949).write_csv(
            f"ml-100k/{name}", include_header=False, separator="\t"
        )


def _write_by_movie(frame, line, path):
    with path.open("w") as file:
        for (movie,), movie_ratings in frame.sort("item").group_by("item", maintain_order=True):
            print(
                f"{movie}:", *(line.format(**row) for row in movie_ratings.iter_rows(named=True)), sep="\n", file=file
            )


def write_parquet_parts(_):
    """Enough ratings that em is the default."""
    Path("data/ratings").mkdir(parents=True)
    for index, part in enumerate(fr.simulate(persons=8_400).frame().iter_slices(70_000)):
        part.write_parquet(f"data/ratings/part{index}.parquet")


WRITERS_BY_KEYWORD = {
    "essays-fit": lambda _: fr.fit("essays.csv", out="essays-fit"),
    "essays.xlsx": lambda essays: essays.rename({"person": "student", "rater": "marker"}).write_excel("essays.xlsx"),
    "2025/item.csv": write_earlier_year,
    "speaking": write_speaking_test,
    "Candidate": write_exam_board,
    "judged.parquet": write_leaderboard,
    "probe.txt": write_movie_ratings,
    "/data/ratings": write_parquet_parts,
}
