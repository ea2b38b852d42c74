"""Seeded random scenarios. Their paths are relative to the directory `inputs`."""

import random

BUILT_IN_ALGORITHMS = [
    *("dude", "sync", "asgd", "delay_adaptive", "uniform", "shuffled", "rescaled", "ringmaster"),
    *("rennala", "malenia", "ringleader", "fedbuff", "fedasync", "ca2fl", "mifa"),
]
LOCAL_TRAINING_ALGORITHMS = ["fedavg", "fedprox", "fedadam", "scaffold", "diloco", "async_diloco"]
PLUGINS = ["Pipeline", "Restart", "Watchdog", "Stream", "Forgetful", "Compensated", "Gossip"]
# Those with many options are repeated, so that they are chosen more often,
# and "ring" is `sync` over a ring.
ALGORITHMS = [*BUILT_IN_ALGORITHMS, *PLUGINS, "dude", "sync", "ring"]
CONTINUOUS = {"malenia", "ringleader", "Stream"}
SERVERLESS = {"ring", "Gossip"}
NO_CONCURRENCY = {"uniform", "shuffled", "rescaled", "ring", *CONTINUOUS}


def generate_scenario(index):
    """Return the scenario with this `index`, as a dict. Two in five use only keys of 0.1.0."""
    generator_type = ScenarioGenerator if index % 5 < 2 else ExtendedScenarioGenerator
    return generator_type(index).generate()


class ScenarioGenerator:
    """Samples one scenario from the keys that every release accepts."""

    algorithm_names = ALGORITHMS

    def __init__(self, index):
        self.rng = random.Random(index)
        self.algorithm_name = self.rng.choice(self.algorithm_names)
        self.has_round_times = index % 2 == 0  # so that many events are simultaneous
        self.is_fault_free = self.sample_bool(0.35)  # no shared link, loss, outage or incident
        self.is_long = self.sample_bool(
            0.04
        )  # enough to be compiled, and to log in several windows
        self.group_sizes = [self.choose(1, 2, 2, 3, 4) for _ in range(self.choose(1, 2, 2, 3))]
        self.worker_count = sum(self.group_sizes)

    def sample_bool(self, probability):
        return self.rng.random() < probability

    def choose(self, *values):
        return self.rng.choice(values)

    def sample_keys(self, probability, **values):
        """Return `values` with each key kept independently with `probability`."""
        return {key: value for key, value in values.items() if self.sample_bool(probability)}

    def generate(self):
        groups = {
            "abc"[index]: self.sample_group(count) for index, count in enumerate(self.group_sizes)
        }
        data = {"seed": self.rng.randrange(1000), "workers": groups, "server": self.sample_server()}
        data |= self.sample_keys(0.15, replicates=2)
        if not self.is_fault_free and self.sample_bool(0.5):
            data["incidents"] = [self.sample_incident() for _ in range(self.choose(1, 2, 4))]
        data |= {"algorithm": self.sample_algorithm(), "stop": self.sample_stop()}
        if self.sample_bool(0.75):
            data |= self.sample_training()
        # A classifier's real size would saturate these slow links.
        if (
            data.get("workload", {}).get("kind") != "quadratic"
            or self.has_round_times
            or self.sample_bool(0.5)
        ):
            data["server"]["message_size"] = self.choose(1000, 1000, "2kB")
        return data | self.sample_evaluation()

    def sample_time(self):
        return (
            self.choose(0.5, 1, 1, 2, 3)
            if self.has_round_times
            else round(self.rng.uniform(0.3, 3), 4)
        )

    def sample_per_worker(self, count, sample_value):
        """Return one value for a group of `count` workers, a list of values, or a range."""
        if count > 1 and self.sample_bool(0.4):
            return [sample_value() for _ in range(count)]
        if count > 1 and self.sample_bool(0.15):
            return {"from": sample_value(), "to": sample_value()}
        return sample_value()

    def sample_distribution(self, count, scale=1):
        def sample_scaled_time():
            return self.sample_time() * scale

        if count > 1 and self.sample_bool(0.1):
            return {
                "kind": "per_worker",
                "of": [self.sample_distribution(1, scale) for _ in range(count)],
            }
        if self.has_round_times:
            return (
                self.sample_discrete_distribution(sample_scaled_time)
                if self.sample_bool(0.15)
                else self.sample_per_worker(count, sample_scaled_time)
            )
        return self.sample_continuous_distribution(
            self.sample_per_worker(count, sample_scaled_time), sample_scaled_time()
        ) | self.sample_keys(0.15, shift=sample_scaled_time() / 4)

    def sample_discrete_distribution(self, sample_time):
        return self.choose(
            {"kind": "mixture", "components": [sample_time(), sample_time()]},
            {"kind": "trace", "path": "times.csv", "replay": self.sample_bool(0.5)},
            {"kind": "edge_case_plugins.py:Retries", "attempt": sample_time()},
        )

    def sample_continuous_distribution(self, mean, time):
        tail = {"kind": "exponential", "mean": 3 * time}
        return self.choose(
            {"kind": "constant", "value": mean},
            {"kind": "exponential", "mean": mean},
            {"kind": "uniform", "low": time / 2, "high": 2 * time},
            {"kind": "normal", "mean": mean, "std": time},
            {"kind": "half_normal", "scale": mean},
            {"kind": "lognormal", "mean": mean, "std": time / 2},
            {"kind": "lognormal", "p50": time, "p99": 4 * time},
            {"kind": "gamma", "mean": mean, "std": time / 2},
            {"kind": "weibull", "mean": mean, "shape": self.choose(0.7, 2)},
            {"kind": "pareto", "mean": mean, "shape": 2.5},
            {"kind": "pareto", "p50": time, "p99": 5 * time},
            {"kind": "mixture", "components": [time, tail], "weights": [4, 1]},
            {"kind": "trace", "path": "times.csv", "replay": self.sample_bool(0.5)},
        )

    def sample_group(self, count):
        group = {"count": count, "compute": self.sample_distribution(count)}
        varied_slowdown = (
            [2] * count if self.has_round_times else {"kind": "uniform", "low": 0.5, "high": 2}
        )
        group |= self.sample_keys(0.25, slowdown=self.choose(0.5, 2, varied_slowdown))
        group |= self.sample_keys(0.5, link=self.sample_link(count))
        group |= self.sample_keys(
            0.25, downlink=self.sample_link(count), uplink=self.sample_link(count)
        )
        if not self.is_fault_free:
            group |= self.sample_keys(0.3, failures=self.sample_failures(count))
            group |= self.sample_keys(
                0.15, joins_at=self.sample_per_worker(count, lambda: 2 * self.sample_time())
            )
            group |= self.sample_keys(
                0.12, leaves_at=self.sample_per_worker(count, lambda: 12 + 6 * self.sample_time())
            )
        return group

    def sample_link(self, count):
        link = {"latency": 0 if self.sample_bool(0.25) else self.sample_distribution(count, 0.5)}
        link |= self.sample_keys(
            0.35, bandwidth=self.sample_per_worker(count, self.sample_bandwidth)
        )
        if not self.is_fault_free and self.algorithm_name not in SERVERLESS:
            link |= self.sample_keys(
                0.35, drop_probability=self.sample_per_worker(count, lambda: self.choose(0.1, 0.3))
            )
        return link

    def sample_bandwidth(self, scale=1):
        rate = (
            self.choose(1000, 2000, 4000)
            if self.has_round_times
            else self.rng.randrange(2000, 20_000)
        )
        return f"{rate * scale}B/s"

    def sample_failures(self, count):
        if self.sample_bool(0.15):
            return {"path": "outages.csv"}
        downtime = 0 if self.sample_bool(0.15) else self.sample_distribution(count)
        return {"uptime": self.sample_distribution(count, 8), "downtime": downtime}

    def sample_server(self):
        server = self.sample_keys(0.3, handling_time=self.sample_distribution(1, 0.25))
        if not self.is_fault_free:
            server |= self.sample_keys(
                0.35, ingress=self.sample_bandwidth(2), egress=self.sample_bandwidth(2)
            )
            server |= self.sample_keys(0.5, retry_after=self.sample_time())
        return server

    def sample_incident(self):
        worker = self.rng.randrange(self.worker_count)
        incident = {"at": self.choose(0, 2, 4, 6) * self.sample_time()}
        incident["workers"] = self.choose("a", worker, worker, sorted({0, worker}))
        incident |= self.sample_keys(0.85, duration=self.choose(0, 1, 2, 4) * self.sample_time())
        return incident | self.choose({"down": True}, {"slowdown": self.choose(0.5, 2, 4)})

    def sample_algorithm(self):
        kind = (
            f"edge_case_plugins.py:{self.algorithm_name}"
            if self.algorithm_name in PLUGINS
            else self.algorithm_name
        )
        return {"kind": kind} | self.sample_algorithm_options() | self.sample_shared_options()

    def sample_algorithm_options(self):
        if self.algorithm_name == "ring":
            return {"kind": "sync", "transport": "ring"}
        workers, small_count = self.rng.randint(1, self.worker_count), self.choose(1, 2, 3, 5)
        options = {
            "dude": {"start": "zeros", "wait_for": workers, "max_age": small_count - 1},
            "sync": {"wait_for": workers, "deadline": 2 * self.sample_time()},
            "ringmaster": {"threshold": small_count},
            "rennala": {"batch": small_count},
            "malenia": {"threshold": self.choose(1.5, 2, 3)},
            "fedbuff": {"buffer": small_count, "staleness_exponent": 0.5},
            "fedasync": {"mixing": 0.8, "staleness_exponent": 0.5},
            "ca2fl": {"buffer": small_count},
            "mifa": {"deadline": 4 + 2 * self.sample_time()},
            "Pipeline": {"depth": small_count},
            "Restart": {"every": small_count, "sends": 2},
            "Watchdog": {"tick": self.sample_time(), "patience": 3 * self.sample_time()},
            "Stream": {"every": small_count},
            "Forgetful": {"most": small_count},
        }
        return self.sample_keys(0.55, **options.get(self.algorithm_name, {}))

    def sample_shared_options(self):
        options = self.sample_keys(0.2, local_steps=self.choose(2, 3), clip=self.choose(0.3, 2))
        if "local_steps" in options and self.algorithm_name != "fedasync":
            options |= self.sample_keys(0.5, local_step_size=0.02)
        if self.algorithm_name not in NO_CONCURRENCY:
            options |= self.sample_keys(0.2, concurrency=self.rng.randint(1, self.worker_count))
        if self.algorithm_name != "ring":
            top_k = {"kind": "top_k", "fraction": self.choose(0.25, 0.5)}
            quantize = {"kind": "quantize", "bits": self.choose(4, 8)}
            options |= self.sample_keys(0.25, compress=self.choose(top_k, quantize))
        return options

    def sample_stop(self):
        time, updates = self.choose(30, 60, 90), self.choose(7, 25, 80)
        if self.is_long:
            return {"time": 60_000 // self.worker_count, "updates": 30_000}
        # Without a time, a run that never updates ends after a count of events, which may change.
        forms = [{"time": time}, {"time": time}, {"time": time, "updates": updates}]
        always_updates = self.algorithm_name != "mifa" and (
            self.is_fault_free or self.algorithm_name in ("asgd", "dude")
        )
        if always_updates:
            forms += [{"updates": updates}] * 2
        return self.choose(*forms)

    def sample_evaluation(self):
        rules = [{"points": self.choose(1, 3, 10)}, {"points": 6, "spacing": "log"}]
        if not self.is_long:
            rules += [{"every": 5 * self.sample_time()}, {"every_updates": self.choose(4, 15)}]
        return self.sample_keys(0.9, evaluate=self.choose(*rules))

    def sample_training(self):
        is_classifier = self.sample_bool(0.15 if self.is_long else 0.35)
        training = {
            "workload": self.sample_classifier() if is_classifier else self.sample_quadratic()
        }
        grids = [0.02, 0.05, [0.01, 0.05], [0.003, 0.01, 0.03]]
        if self.is_long:  # steps that are stable, or rounding errors would grow without end
            grids = [0.002, [0.001, 0.003]]
        elif not is_classifier:
            grids.append([0.05, 1e4])  # one diverges
        training["step_size"] = self.choose(*grids)
        return training | self.sample_keys(0.5, optimizer=self.sample_optimizer())

    def sample_quadratic(self):
        workload = {"kind": "quadratic"} | self.sample_keys(0.6, noise=0.5, start=2)
        if self.sample_bool(0.4):
            centers = [
                [self.rng.uniform(-3, 3) for _ in range(4)] for _ in range(self.worker_count)
            ]
            curvatures = [self.choose(0.5, 1, 2) for _ in range(self.worker_count)]
            return workload | {"centers": centers, "curvatures": curvatures}
        workload |= self.sample_keys(0.5, dim=self.choose(3, 40), condition=4, heterogeneity=3)
        return workload | self.sample_keys(0.1, dtype="float32")

    def sample_classifier(self):
        softmax = {"kind": "softmax", "gap": False}
        workload = self.choose(
            softmax,
            softmax | {"kind": "logistic", "data": {"kind": "digits", "positive": [1, 3, 8]}},
            softmax,
            {"kind": "mlp", "hidden": self.choose([8], [12, 6])},
            {"kind": "cnn", "channels": [3], "kernel": 3, "hidden": [8]},
        )
        skewed = {"kind": "dirichlet", "alpha": 0.5, "equal_size": self.sample_bool(0.5)}
        partitions = ["iid", skewed]
        if "data" not in workload and self.worker_count <= 10:
            partitions.append("by_label")
        workload = {"data": "digits", "partition": self.choose(*partitions)} | workload
        workload |= {"batch_size": self.choose(1, 4, 16)} | self.sample_keys(0.4, l2=0.01)
        return workload | self.sample_keys(1 if self.is_long else 0.85, dtype="float64")

    def sample_optimizer(self):
        schedule = self.choose(
            {"kind": "constant"},
            {"kind": "linear"},
            {"kind": "cosine"},
            {"kind": "inverse_sqrt"} | self.sample_keys(0.5, every=5),
            {"kind": "step", "every": 6, "factor": 0.5},
        )
        rules = [{}, {"momentum": 0.5}, {"kind": "adam", "beta1": 0.8, "epsilon": 1e-4}]
        rule = {} if self.algorithm_name == "fedasync" else self.choose(*rules)
        return rule | self.sample_keys(0.7, schedule=schedule | self.sample_keys(0.3, warmup=4))


class ExtendedScenarioGenerator(ScenarioGenerator):
    """Adds the keys of 0.2.0: local training, regions, prices, elastic barriers and searches."""

    algorithm_names = [*ALGORITHMS, *LOCAL_TRAINING_ALGORITHMS * 2, "dc_asgd"]

    def generate(self):
        data = super().generate()
        if self.sample_bool(0.4):
            region = {"latency": self.sample_time() / 4, "bandwidth": self.sample_bandwidth(2)}
            data["regions"] = {"remote": region | self.sample_keys(0.5, price_per_gb=0.08)}
            data["workers"]["a"]["region"] = "remote"
        workload = data.get("workload")
        if workload and workload["kind"] != "quadratic":
            workload["weights"] = self.choose("equal", "samples")
        if workload and not self.is_long:
            data["target"] = {"loss": self.choose(0.5, 2, 8)}
            data["stop"] |= self.sample_keys(0.4, target=True)
            if (
                workload["kind"] == "quadratic"
                and "time" in data["stop"]
                and self.sample_bool(0.25)
            ):
                data["step_size"] = "auto"
        return data

    def sample_group(self, count):
        return super().sample_group(count) | self.sample_keys(0.3, price_per_hour=2)

    def sample_failures(self, count):
        if self.sample_bool(0.3):
            offset = self.choose(0, {"kind": "uniform", "low": 0, "high": 12})
            return {"period": 12, "uptime": 8, "offset": offset}
        return super().sample_failures(count)

    def sample_server(self):
        give_up_after = self.choose("never", self.sample_time())
        options = self.sample_keys(0.4, give_up_after=give_up_after, restart_time=0.5)
        return super().sample_server() | options

    def sample_shared_options(self):
        if self.algorithm_name == "dc_asgd":
            return {}
        if self.algorithm_name not in LOCAL_TRAINING_ALGORITHMS:
            return super().sample_shared_options()
        options = {"local_steps": self.choose(2, 4)}
        if self.algorithm_name != "scaffold":
            local_optimizer = self.choose({"kind": "sgd", "momentum": 0.5}, {"kind": "adamw"})
            options |= self.sample_keys(0.3, local_optimizer=local_optimizer, balance_steps=True)
        return options | self.sample_keys(0.3, server_rate=0.5, clip=2)

    def sample_optimizer(self):
        optimizer = super().sample_optimizer()
        if self.algorithm_name in ("fedadam", "diloco", "async_diloco"):  # these bring their own
            return {key: value for key, value in optimizer.items() if key == "schedule"}
        return optimizer
