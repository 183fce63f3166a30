"""Assigns identities to sightings across cameras.

Each stage loads its input from the gallery, computes its result with a pure function, and then writes the result.
`reassociation_policy` decides which sightings take part.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

import sqlalchemy as sa

from gallery.gallery import Gallery
from gallery.records import Sighting, SightingFilter, build_time_filter
from gallery.repositories.people import sightings
from gallery.repositories.people.sightings import IdentityAssignment
from runtime.common.records import SightingUpdate
from tracking.association.config import DEFAULT_CONFIG, AssociationConfig
from tracking.association.identification import find_name_candidates, identify_sightings, select_similar_sightings
from tracking.association.reassociation_policy import ReassociationPolicy
from tracking.association.references import ReferenceSet, compute_centroids
from tracking.association.sighting_clustering import cluster_sightings, inherit_identity_ids, select_candidates
from tracking.association.site.site_model import SiteModel
from tracking.association.storage import loaders, writers
from tracking.association.storage.reference_cache import ReferenceCache
from tracking.association.storage.site_model_cache import SiteModelCache
from tracking.association.thresholds import MatchThresholds
from tracking.association.user_groups import decide_group_names


class IdentityAssociator:
    """Any thread may call any method.

    `get_site_model` and `get_references` accept a read transaction. Every other method with a `connection` parameter
    needs a write transaction, and the gallery's write lock serializes those calls.
    """

    def __init__(
        self,
        gallery: Gallery,
        thresholds: MatchThresholds,
        alert_cooldown_seconds: float = 300,
        config: AssociationConfig = DEFAULT_CONFIG,
    ) -> None:
        self._gallery = gallery
        self._window_seconds = thresholds.association_window_seconds
        self._alert_cooldown_seconds = alert_cooldown_seconds
        self._config = config
        self._site_model_cache = SiteModelCache(thresholds, config)
        self._reference_cache = ReferenceCache()
        self._neighbor_loader = loaders.NeighborLoader(gallery)

    def get_site_model(self, connection: sa.Connection) -> SiteModel:
        return self._site_model_cache.get_site_model(connection)

    def get_references(self, connection: sa.Connection, site_model: SiteModel) -> ReferenceSet:
        """Return the references of all named identities, centered by `site_model`."""
        return self._reference_cache.get_all_references(connection, site_model)

    def invalidate_site_model(self) -> None:
        """Discard the site model, after sightings that it may have been fitted to were deleted."""
        self._site_model_cache.invalidate_site_model()

    def clear_references(self) -> None:
        """Drop all reference embeddings from memory, as an erasure requires."""
        self._reference_cache.clear_references()

    def store_updates(self, updates: Sequence[SightingUpdate]) -> list[Sighting]:
        """Run `ingest_updates` in a new write transaction."""
        if not updates:
            return []
        with self._gallery.write_transaction() as connection:
            return self.ingest_updates(connection, updates)

    def ingest_updates(self, connection: sa.Connection, updates: Sequence[SightingUpdate]) -> list[Sighting]:
        """Store and associate `updates`. Return the new sightings, with the identities of their first events."""
        if not updates:
            return []
        policy = ReassociationPolicy(self._config, len(updates))
        last_id = sightings.get_last_sighting_id(connection)
        changed_sightings = sightings.upsert_sightings(connection, updates, policy.should_reassociate)
        if not changed_sightings:
            return []
        new_ids = {sighting.id for sighting in changed_sightings if sighting.id > last_id}
        site_model = self._site_model_cache.get_site_model(connection, after_write=True)
        now = max(sighting.end for sighting in changed_sightings)
        if policy.is_bulk_write:
            self._site_model_cache.count_transitions(connection, site_model, now)
            changed_sightings.sort(key=lambda sighting: sighting.end)
            for batch in self._load_batches(connection, [sighting.id for sighting in changed_sightings]):
                self._reassociate_batch(connection, batch, batch, new_ids, site_model)
        else:
            recent_sightings = sightings.list_recent_sightings(
                connection, policy.build_revision_filter(now), self._config.max_revised_sightings
            )
            self._reassociate_batch(connection, recent_sightings, changed_sightings, new_ids, site_model)
        return sightings.get_sightings_by_ids(connection, new_ids)

    def reassociate_sightings(self, connection: sa.Connection, sighting_ids: Sequence[int]) -> None:
        """Identify and cluster stored sightings again after their times changed. `sighting_ids` is in time order."""
        self._neighbor_loader.invalidate_first_crop_id()
        site_model = self.get_site_model(connection)
        for batch in self._load_batches(connection, sighting_ids):
            self._reassociate_batch(connection, batch, batch, set(), site_model)

    def apply_references(self, connection: sa.Connection, identity_id: int, since: float | None = None) -> None:
        """Identify again the sightings that the references of `identity_id` could name, or make ambiguous.

        With `since`, in UTC seconds, only the references from that time on are applied.
        """
        site_model = self.get_site_model(connection)
        all_references = self.get_references(connection, site_model)
        references = all_references.select_identity(identity_id, SightingFilter(since=since))
        if not references.references:
            return
        similar_sightings: list[Sighting] = []
        for batch in self._load_reference_candidates(connection, references):
            similar_sightings += select_similar_sightings(batch, references)
        similar_sightings.sort(key=lambda sighting: sighting.start)
        for batch in self._load_batches(connection, [sighting.id for sighting in similar_sightings]):
            assignments, revoked_sightings = self._identify_batch(connection, batch, site_model, keep_names=True)
            assignments += writers.create_unnamed_assignments(connection, revoked_sightings)
            sightings.apply_assignments(connection, assignments)

    def _load_batches(self, connection: sa.Connection, sighting_ids: Sequence[int]) -> Iterator[list[Sighting]]:
        """Read each batch lazily, so that it reflects the writes for the preceding batches."""
        batch_size = self._config.max_revised_sightings
        for offset in range(0, len(sighting_ids), batch_size):
            yield sightings.get_sightings_by_ids(connection, sighting_ids[offset : offset + batch_size])

    def _load_reference_candidates(
        self, connection: sa.Connection, references: ReferenceSet
    ) -> Iterable[list[Sighting]]:
        """Return batches of the sightings in the association window of `references`, or the nearest if too many."""
        time_filter = build_time_filter(references.references, self._window_seconds)
        if not sightings.exceeds_count(connection, time_filter, self._config.max_scanned_sightings):
            return sightings.iterate_sighting_batches(connection, time_filter)
        all_queries = [*references.references, *compute_centroids(references.references)]
        queries = all_queries[-self._config.proposal_query_count :]
        return [
            self._neighbor_loader.load_neighbors(connection, queries, self._config.proposed_crop_count, time_filter)
        ]

    def _reassociate_batch(
        self,
        connection: sa.Connection,
        recent_sightings: Sequence[Sighting],
        changed_sightings: Sequence[Sighting],
        new_ids: Collection[int],
        site_model: SiteModel,
    ) -> None:
        """Identify the recent and the changed sightings, cluster those that stay unnamed, and publish the events."""
        sightings_by_id = {sighting.id: sighting for sighting in (*recent_sightings, *changed_sightings)}
        assignments, revoked_sightings = self._identify_batch(connection, list(sightings_by_id.values()), site_model)
        identified_ids = {assignment.sighting.id for assignment in assignments}
        sightings_by_id |= {sighting.id: sighting for sighting in revoked_sightings}
        reassignable_sightings = [
            sighting
            for sighting in sightings_by_id.values()
            if sighting.id not in identified_ids and sighting.origin == "automatic"
        ]
        if reassignable_sightings:
            assignments += self._cluster_batch(connection, reassignable_sightings, changed_sightings, site_model)
        batch_new_ids = [sighting.id for sighting in changed_sightings if sighting.id in new_ids]
        sightings.apply_assignments(connection, assignments, batch_new_ids)
        writers.publish_arrivals_and_alerts(
            connection, assignments, changed_sightings, identified_ids, self._alert_cooldown_seconds
        )

    def _identify_batch(
        self, connection: sa.Connection, batch: Sequence[Sighting], site_model: SiteModel, keep_names: bool = False
    ) -> tuple[list[IdentityAssignment], list[Sighting]]:
        """Return the assignments of names and of whole user groups, and the automatic sightings that lose a name.

        `keep_names` is passed to `identify_sightings`.
        """
        time_filter = build_time_filter(batch, self._window_seconds)
        references = self._reference_cache.get_window_references(connection, site_model, time_filter)
        candidates = find_name_candidates(batch, references)
        context_sightings = loaders.load_name_context(connection, list(candidates.values()), self._config)
        result = identify_sightings(batch, candidates, context_sightings, references, keep_names)

        user_groups = loaders.load_user_groups(connection, result)
        decisions = decide_group_names(user_groups, result, references)

        assignments = [assignment for assignment in result.assignments if not assignment.sighting.is_in_user_group]
        assignments += writers.create_user_group_assignments(connection, decisions)
        return assignments, [sighting for sighting in result.revoked_sightings if sighting.origin == "automatic"]

    def _cluster_batch(
        self,
        connection: sa.Connection,
        reassignable_sightings: Sequence[Sighting],
        changed_sightings: Sequence[Sighting],
        site_model: SiteModel,
    ) -> list[IdentityAssignment]:
        """Return an assignment to an unnamed identity for each of `reassignable_sightings`."""
        time_filter = build_time_filter(reassignable_sightings, self._window_seconds)
        neighbors = self._neighbor_loader.load_neighbors(
            connection, changed_sightings, self._config.neighbor_crop_count, time_filter
        )
        candidates = select_candidates(reassignable_sightings, neighbors, site_model)
        finalized_identities = loaders.load_finalized_identities(
            connection, reassignable_sightings, candidates, time_filter, self._config.finalized_sightings_per_camera
        )

        clusters = cluster_sightings(reassignable_sightings, finalized_identities, site_model)
        identity_ids = inherit_identity_ids(clusters, finalized_identities)

        return writers.create_cluster_assignments(connection, clusters, identity_ids)
