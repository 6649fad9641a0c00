"""All the stages' records together, and the tables that join them."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from crl_core.power.planning import Choice
from crl_core.programs.enrichment import enrich, leading
from crl_core.programs.profiles import MOST_MODELLED
from crlflow.data.cache.store import Record, Ref
from crlflow.data.readers.tables import read_gene_sets
from crlflow.data.results.effects import FILE_NAME as EFFECTS
from crlflow.data.results.effects import StoredEffects
from crlflow.data.vocabulary import Screen
from crlflow.tasks.contexts import stacked
from crlflow.tasks.effects import Effects
from crlflow.tasks.evaluate.scorecard import Evaluation
from crlflow.tasks.extrapolate import Extrapolation
from crlflow.tasks.factors import Factors
from crlflow.tasks.fit import Fitted
from crlflow.tasks.graph import Graph
from crlflow.tasks.network import GeneNetwork
from crlflow.tasks.power.plans import LIMITS, Planner
from crlflow.tasks.preprocess import Prepared
from crlflow.tasks.programs import Programs
from crlflow.tasks.quality import Quality
from crlflow.tasks.scores import Estimated
from crlflow.tasks.umap import Embedding

CHECK_COLUMNS = ["perturbation", "check", "detail"]
ENRICHMENT_COLUMNS = ["program", "direction", "gene_set", "overlap", "set_size", "q_value", "genes"]
# A smaller set cannot be told from chance, and would only add to the number of tests.
MIN_SET_GENES = 3
# Enrichment describes a program and is no finding to act on, so it has the customary looser rate.
ENRICHMENT_FDR = 0.05
# One or two genes can be significant on a small panel, and are no pathway.
NAMING_GENES = 3


class Study:
    """A record is None when its stage did not run, as for a condition summary."""

    def __init__(
        self, stages: dict[str, Ref], title: str, version: str, fdr: float, seed: int, gene_sets: Path | None
    ) -> None:
        def optional(stage: str, kind: type[Record]) -> Record | None:
            return stages[stage].load(kind) if stage in stages else None

        self.version, self.fdr, self.seed, self.gene_sets = version, fdr, seed, gene_sets
        self.screen, self.effects = stages["ingest"].load(Screen), stages["effects"].load(Effects)
        self.title = title + f", where {self.screen.receipt.where}" * bool(self.screen.receipt.where)
        self.changes = StoredEffects(stages["effects"].files / EFFECTS)
        pilot = self.effects.pilot
        self.planners = [Planner(pilot, self.changes, context, Choice()) for context in pilot.pilots]
        self.quality = stages["quality"].load(Quality)
        self.prepared, self.embedding = optional("preprocess", Prepared), optional("umap", Embedding)
        self.factors, self.scores = optional("factors", Factors), optional("scores", Estimated)
        self.fitted, self.graph = optional("fit", Fitted), stages["graph"].load(Graph)
        self.network = stages["network"].load(GeneNetwork)
        self.fit = self.fitted.fit if self.fitted else None
        self.programs = (self.fitted and self.fitted.programs) or stages["programs"].load(Programs)
        self.extrapolation = stages["extrapolate"].load(Extrapolation)
        self.evaluation = stages["evaluate"].load(Evaluation)

    @property
    def from_observations(self) -> bool:
        """Whether the programs are CLIMB's factors, and not groups of perturbations."""
        return bool(self.fitted and self.fitted.options.factors)

    @property
    def nouns(self) -> tuple[str, str]:
        """What a row and a column of the input are."""
        return self.screen.receipt.rows.removesuffix("s"), "pixel value" if self.screen.image else "gene"

    @cached_property
    def tested(self) -> bool:
        """Whether the effects have q-values, which takes a measure of noise."""
        return bool(self.effects.perturbations["q_value"].notna().any())

    @cached_property
    def conditions(self) -> np.ndarray:
        """Each cell's condition, or "" if it was left out."""
        conditions = self.screen.cells["condition"].to_numpy(object)
        return np.where(self.prepared.layout.kept, conditions, "") if self.prepared else conditions

    @cached_property
    def dropped_cells(self) -> dict[str, int]:
        filtered = self.prepared.dropped if self.prepared else {}
        return {reason: n for reason, n in (self.screen.receipt.dropped_cells | filtered).items() if n}

    @cached_property
    def program_of(self) -> dict[str, str]:
        return dict(zip(self.programs.members["perturbation"], self.programs.members["program"], strict=True))

    @cached_property
    def perturbations(self) -> pd.DataFrame:
        """With contexts, each target that any of them tested has a row in all."""
        tested, arms = self.effects.perturbations.set_index("perturbation"), self.effects.arms
        arms = arms[
            arms["perturbation"].isin(
                self.screen.singles if self.has_contexts else arms["perturbation"][tested.index]
            )
        ]
        table = (
            tested[["n_cells", "effect", "q_value"]]
            .reindex(arms.index)
            .fillna({"n_cells": arms["n_cells"].astype("Int64")})
        )
        table = table.rename_axis("perturbation").reset_index()
        names = table["perturbation"]
        fractions = self.fitted.responder_fraction if self.fitted else {}
        bounds = self.fitted.responder_interval if self.fitted else {}
        limits = pd.concat([each.limits() for each in self.planners] or [pd.DataFrame()])
        low, high = np.reshape([bounds.get(name, (np.nan, np.nan)) for name in names], (-1, 2)).T
        return table.assign(
            responder_fraction=[fractions.get(name, np.nan) for name in names],
            program=[self.program_of.get(name, "") for name in names],
            responder_low=low,
            responder_high=high,
            direction=[self.network.directions.get(name, "") for name in names],
            shared_response=[self.programs.shared.get(name, np.nan) for name in names],
            **{name: names.map(limits[name]) if self.planners else np.nan for name in LIMITS},
        )

    @cached_property
    def plan(self) -> pd.DataFrame | None:
        """power.csv, if the noise is known."""
        return (
            stacked({each.context: each.perturbations() for each in self.planners}) if self.planners else None
        )

    @property
    def has_contexts(self) -> bool:
        return any(self.screen.contexts)

    def by_context(self, table: pd.DataFrame) -> pd.DataFrame:
        """A table of arms as users get it: with the target as `perturbation`, and a last column `context`."""
        if not self.has_contexts:
            return table
        arms = self.effects.arms.loc[table["perturbation"]]
        return table.assign(**{name: arms[name].to_numpy() for name in ("perturbation", "context")})

    @property
    def misfit(self) -> list[str]:
        """Where the data contradict the model whose edges are reported."""
        if self.has_contexts:
            return self.graph.misfit
        return self.fit.warnings if self.fit else []

    @cached_property
    def loadings(self) -> pd.DataFrame:
        if self.fitted:
            return self.fitted.loadings
        assert self.programs.genes
        return self.programs.genes.loadings

    @property
    def shared(self) -> pd.DataFrame | None:
        """The genes of the shared responses, if there are any."""
        return self.programs.genes.shared if self.programs.genes and self.programs.shared else None

    @property
    def has_many_programs(self) -> bool:
        """Whether they are too many to show without their families."""
        return len(self.programs.names) > MOST_MODELLED

    @cached_property
    def hierarchy(self) -> pd.DataFrame:
        """Each program's family, which is named after the first of them, and any pathway."""
        names = self.programs.names
        table = pd.DataFrame({"program": pd.Series(names, dtype=object)})
        families = table.groupby(np.array(self.programs.family or range(len(names)), int))["program"]
        first, others = families.transform("first"), families.transform("size") - 1
        table = table.assign(
            family=[
                name + f" and {more} more" * (more > 0) for name, more in zip(first, others, strict=True)
            ],
            n_perturbations=np.bincount(self.programs.grouping.program, minlength=len(names)),
            stability=[self.programs.stability.get(name, np.nan) for name in names],
            modelled=np.arange(len(names)) < (len(self.fit.edges) if self.fit else 0),
        )
        if not self.gene_sets:
            return table
        best = self._naming_sets.reindex(names)
        return table.assign(
            pathway=best["gene_set"].fillna("").to_numpy(object),
            pathway_direction=best["direction"].fillna("").to_numpy(object),
            pathway_q_value=best["q_value"].to_numpy(float),
        )

    @property
    def edges(self) -> pd.DataFrame:
        return self.graph.edges

    @cached_property
    def checks(self) -> pd.DataFrame:
        rows = self.effects.checks + self.programs.checks + (self.fitted.checks if self.fitted else [])
        rows += self.network.checks
        checks = pd.DataFrame(rows, columns=CHECK_COLUMNS, dtype=str)
        return checks.sort_values("perturbation", kind="stable", ignore_index=True)

    @cached_property
    def tested_sets(self) -> dict[str, np.ndarray]:
        """The user's gene sets that have enough genes in the programs, as masks over those genes."""
        if self.gene_sets is None:
            return {}
        genes = self.loadings.iloc[:, 0].astype(str).str.upper()
        masks = {
            name: genes.isin([gene.upper() for gene in members]).to_numpy()
            for name, members in read_gene_sets(self.gene_sets).items()
        }
        return {name: mask for name, mask in masks.items() if mask.sum() >= MIN_SET_GENES}

    @cached_property
    def enrichment(self) -> pd.DataFrame:
        """The gene sets over-represented among the genes that rise or fall most with each program."""
        if not self.tested_sets or not self.programs.names:
            return pd.DataFrame(columns=ENRICHMENT_COLUMNS)
        genes, values = self.loadings.iloc[:, 0].to_numpy(), self.loadings.iloc[:, 1:].to_numpy().T
        labels = [(name, direction) for name in self.programs.names for direction in ("up", "down")]
        lists = np.array([leading(sign * column) for column in values for sign in (1, -1)])
        lists &= np.repeat([self._moved(name, genes) for name in self.programs.names], 2, axis=0)
        names, sets = list(self.tested_sets), np.array(list(self.tested_sets.values()))
        overlap, q_value = enrich(lists, sets)
        rows = [
            (*labels[i], names[j], overlap[i, j], sets[j].sum(), q, " ".join(genes[lists[i] & sets[j]]))
            for (i, j), q in np.ndenumerate(q_value)
            if q <= ENRICHMENT_FDR
        ]
        return pd.DataFrame(rows, columns=ENRICHMENT_COLUMNS).sort_values("q_value", kind="stable")

    @cached_property
    def _naming_sets(self) -> pd.DataFrame:
        """Under each program that has one, its clearest gene set. Of equally clear ones, the smallest."""
        found = self.enrichment[self.enrichment["overlap"] >= NAMING_GENES]
        return found.sort_values(["q_value", "set_size"]).drop_duplicates("program").set_index("program")

    @cached_property
    def pathways(self) -> dict[str, str]:
        """The same in words, with the way that the set's genes go as the program rises."""
        return {name: f"{row.gene_set} {row.direction}" for name, row in self._naming_sets.iterrows()}

    def _moved(self, program: str, genes: np.ndarray) -> np.ndarray:
        """The genes that a program's members were shown to change, other than their own.

        Loadings also follow what merely varies with those genes among the controls.
        """
        if not self.tested:
            return np.ones(len(genes), bool)
        return pd.Index(genes).isin(self.changed_genes.get(program, {}).get(False, ()))

    @cached_property
    def changed_genes(self) -> dict[str, dict[bool, set[str]]]:
        """For each program, the genes that its members changed, by whether a gene is the member's own."""
        genes, arms = self.effects.genes, self.effects.arms["perturbation"].str.casefold()
        folded = {gene: gene.casefold() for gene in self.screen.genes}
        is_own = genes["gene"].map(folded).to_numpy(object) == genes["perturbation"].map(arms).to_numpy(
            object
        )
        found: dict[str, dict[bool, set[str]]] = {}
        for (program, own), names in genes["gene"].groupby(
            [genes["perturbation"].map(self.program_of), is_own]
        ):
            found.setdefault(program, {})[bool(own)] = set(names)
        return found

    @property
    def _records(self) -> list:
        earlier = (self.screen, self.prepared, self.effects, self.programs, self.factors, self.scores)
        later = (self.fitted, self.network, self.graph, self.embedding, self.extrapolation, self.evaluation)
        return [record for record in (*earlier, *later) if record is not None]

    @cached_property
    def warnings(self) -> list[str]:
        warnings = [warning for record in self._records for warning in getattr(record, "warnings", ())]
        if self.gene_sets and self.programs.names and not self.tested_sets:
            warnings.append(
                f"No gene set has {MIN_SET_GENES} of the programs' genes, so enrichment was not tested. "
                "The GMT file must name genes as the screen does."
            )
        return list(dict.fromkeys(warnings))
