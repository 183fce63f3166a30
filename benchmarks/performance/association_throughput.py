"""Replay synthetic embeddings as many live cameras, and time association, storage and indexing.

Each camera always shows --people people. A person stays for 10 to 30 seconds and appears on a nearby camera 5 to 30
seconds later, for an average of 8 sightings. Sightings are updated every second, with crops and a frame.
"""

import argparse
import heapq
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from app.bootstrap import load_models, open_gallery
from app.services.identity_service import IdentityService
from app.settings import Settings
from benchmarks.population import Population
from gallery.maintenance import retention
from gallery.records import NO_FILTER, Sighting
from gallery.repositories.people.sightings import iterate_sighting_batches
from runtime.common.embeddings import l2_normalize
from runtime.common.records import Crop, SightingUpdate
from runtime.common.types import FloatArray
from runtime.process_setup import configure_environment
from tracking.association.associator import IdentityAssociator

CROP_BYTES = 6_000
FRAME_BYTES = 25_000
REAPPEARANCE_PROBABILITY = 7 / 8
REGISTERED_COUNT = 50
REPORT_INTERVAL_SECONDS = 30


@dataclass
class SimulatedSighting:
    key: str
    person_index: int
    camera_index: int
    start: float
    end: float
    appearance: FloatArray
    crops: list[Crop] = field(default_factory=list)


class SiteSimulator:
    """Generates the sighting updates of a ring of cameras."""

    def __init__(self, population: Population, camera_count: int, people_per_camera: int) -> None:
        self.now = time.time()
        self.people: list[FloatArray] = []
        self._population = population
        self._camera_count = camera_count
        self._rng = population.rng
        self._key_counter = itertools.count()
        # For each camera, a heap of (arrival time, person index).
        self._arrival_queues: list[list[tuple[float, int]]] = [[] for _ in range(camera_count)]
        self._open_sightings = [
            self._start_sighting(camera_index, min_duration_seconds=1)
            for camera_index in range(camera_count)
            for _ in range(people_per_camera)
        ]

    def _start_sighting(self, camera_index: int, min_duration_seconds: float = 10) -> SimulatedSighting:
        arrival_queue = self._arrival_queues[camera_index]
        if arrival_queue and arrival_queue[0][0] <= self.now:
            _, person_index = heapq.heappop(arrival_queue)
        else:
            person_index = len(self.people)
            self.people.append(self._population.sample_people(1))
        key = f"{person_index}-{next(self._key_counter)}"
        end = self.now + self._rng.uniform(min_duration_seconds, 30)
        appearance = self._population.sample_appearances(self.people[person_index])
        return SimulatedSighting(key, person_index, camera_index, self.now + 0.1, end, appearance)

    def _schedule_reappearance(self, sighting: SimulatedSighting) -> None:
        camera_index = (sighting.camera_index + self._rng.choice([-2, -1, 1, 2])) % self._camera_count
        arrival_time = self.now + self._rng.uniform(5, 30)
        heapq.heappush(self._arrival_queues[camera_index], (arrival_time, sighting.person_index))

    def simulate_second(self) -> Iterator[SightingUpdate]:
        self.now += 1
        for index, sighting in enumerate(self._open_sightings):
            age_seconds = self.now - sighting.start
            is_open = self.now < sighting.end
            next_crop_age = 2 ** len(sighting.crops) - 1
            if age_seconds + 0.1 >= next_crop_age:
                embedding = self._population.sample_crop_embeddings(sighting.appearance)[0]
                sighting.crops.append(Crop(self.now, bytes(CROP_BYTES), embedding))
            yield SightingUpdate(
                key=sighting.key,
                camera=f"camera-{sighting.camera_index}",
                start=sighting.start,
                end=self.now,
                open=is_open,
                embedding=l2_normalize(np.sum([crop.embedding for crop in sighting.crops], 0)),
                weight=age_seconds / 2,
                crops=tuple(sighting.crops),
                frame=bytes(FRAME_BYTES),
            )
            if not is_open:
                if self._rng.random() < REAPPEARANCE_PROBABILITY:
                    self._schedule_reappearance(sighting)
                self._open_sightings[index] = self._start_sighting(sighting.camera_index)


def measure_writes(simulator: SiteSimulator, associator: IdentityAssociator) -> tuple[list[float], float]:
    """Store REPORT_INTERVAL_SECONDS batches. Return each write's wall-clock seconds, and the mean CPU seconds."""
    batches = [list(simulator.simulate_second()) for _ in range(REPORT_INTERVAL_SECONDS)]
    write_seconds = []
    cpu_start_time = time.process_time()
    for updates in batches:
        start_time = time.perf_counter()
        associator.store_updates(updates)
        write_seconds.append(time.perf_counter() - start_time)
    return write_seconds, (time.process_time() - cpu_start_time) / REPORT_INTERVAL_SECONDS


def print_accuracy(sightings: list[Sighting], person_count: int) -> None:
    person_counts: dict[int, Counter[str]] = defaultdict(Counter)  # By identity id.
    is_name_correct = []
    for sighting in sightings:
        person = sighting.key.split("-")[0]
        person_counts[sighting.identity_id][person] += 1
        if sighting.name:
            is_name_correct.append(sighting.name == person)
    misassigned_count = sum(counts.total() - max(counts.values()) for counts in person_counts.values())
    print(f"{len(sightings)} sightings of {person_count} people in {len(person_counts)} identities")
    print(f"{misassigned_count / len(sightings):.1%} are assigned to the identity of another person")
    print(f"{is_name_correct.count(False)} of {len(is_name_correct)} names are wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, help="see benchmarks.population")
    parser.add_argument("--cameras", type=int, default=200)
    parser.add_argument("--people", type=int, default=5, help="per camera")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--store", help="the URL of an empty PostgreSQL database")
    options = parser.parse_args()
    configure_environment()
    models = load_models(Settings(device="cpu"))
    population = Population(options.recording)
    simulator = SiteSimulator(population, options.cameras, options.people)
    with (
        TemporaryDirectory() as directory,
        open_gallery(Path(directory), models.embedder, url=options.store) as gallery,
    ):
        associator = IdentityAssociator(gallery, models.thresholds)
        identity_service = IdentityService(gallery, associator, models)
        for person_index, person in enumerate(simulator.people[:REGISTERED_COUNT]):
            embedding = population.sample_crop_embeddings(population.sample_appearances(person))[0]
            identity_service.register_identity(
                [Crop(simulator.now, b"", embedding)], allow_duplicate=True, name=str(person_index)
            )
        print("| Seconds replayed | Crops | Seconds per second | CPU seconds per second | Longest write |")
        print("|---" * 5 + "|")
        for replayed_seconds in range(REPORT_INTERVAL_SECONDS, options.seconds + 1, REPORT_INTERVAL_SECONDS):
            write_seconds, cpu_seconds = measure_writes(simulator, associator)
            timings = f"{np.mean(write_seconds):.2f} | {cpu_seconds:.2f} | {max(write_seconds):.2f}"
            print(f"| {replayed_seconds} | {len(gallery.index)} | {timings} |", flush=True)
        with gallery.read_transaction() as connection:
            sightings = list(itertools.chain.from_iterable(iterate_sighting_batches(connection, NO_FILTER)))
            stored_bytes = retention.get_stored_bytes(connection)
        directory_bytes = sum(path.stat().st_size for path in Path(directory).iterdir())
        print(f"{stored_bytes / 1e6:.0f} MB of sightings, and {directory_bytes / 1e6:.0f} MB in the data directory")
    print_accuracy(sightings, len(simulator.people))


if __name__ == "__main__":
    main()
