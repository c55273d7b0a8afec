"""Building an engine, phase by phase. Features wire themselves in through their builders."""

import contextlib

from stepgraph.compile.cache import CompileCache
from stepgraph.compile.garbage_collection import gc_threshold_raised
from stepgraph.config import EngineConfig
from stepgraph.runtime.assembly import phases
from stepgraph.runtime.assembly.controls import Controls
from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.assembly.features import make_builders
from stepgraph.runtime.assembly.memory_profile import allocate_kv_cache
from stepgraph.runtime.assembly.scopes import DeviceScope, Stopwatch, out_of_memory_as_value_error
from stepgraph.runtime.assembly.template import RankTemplate
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.engine.driver import Driver
from stepgraph.runtime.engine.input_processor import InputContext
from stepgraph.runtime.weights.updates import WeightUpdater


def build(
    config: EngineConfig,
    is_worker: bool = False,
    topology: Topology | None = None,
    template: RankTemplate | None = None,
) -> Engine:
    """With `is_worker`, the parent process orders arrivals, and no rank broadcasts them.

    By default the ranks form their groups here. With a `template`, the rank is built apart from
    the other replicas, and its weights get no values.
    """
    stopwatch = Stopwatch()
    with gc_threshold_raised(), contextlib.ExitStack() as cleanup:
        # Decide everything, and refuse what cannot work, before any weight is read.
        context, stated_config = phases.plan_engine(config, cleanup, topology, template)
        budget = phases.open_budget(context)
        builders, task = make_builders(context)
        compile_cache = CompileCache(config.compilation_config.cache_dir)
        usable_cache = compile_cache if compile_cache.open() else None
        kernel_cache = usable_cache.kernels if usable_cache else None
        scope = DeviceScope.on_current_stream(context.plan.device, kernel_cache)
        wait_for_triton = phases.start_triton(context.plan, scope)
        stopwatch.lap("config and device")

        tokenizer, defaults = phases.load_tokenizer(context, usable_cache)
        stopwatch.lap("tokenizer")

        with out_of_memory_as_value_error(), scope():
            with phases.loading_weights(context, builders, budget, scope, template):
                ranks = context.topology.model_group
                weights = WeightUpdater(context.model, stated_config, config, context.plan, ranks)
                stopwatch.lap("weights")

                resources = phases.allocate_resources(
                    context, builders, task, tokenizer, defaults, weights, budget, usable_cache
                )
                for builder in builders:
                    builder.inspect_model(resources)
                for builder in builders:
                    builder.before_compile(resources)
                budget.measure("request state and sampler")
                stopwatch.lap("buffers")

                phases.compile_base_model(context, resources)
                stopwatch.lap("compile")
            stopwatch.lap("weights")

            for builder in builders:
                builder.compile(resources)
            stopwatch.lap("compile")

            features = [x for builder in builders for x in builder.make_features(resources)]
            runner = phases.make_runner(context, resources, task.make_head(resources))
            wait_for_triton()
            num_blocks = allocate_kv_cache(context, builders, resources, runner, template)
            stopwatch.lap("memory profile")

        core = phases.make_core(
            context, resources, runner, features, num_blocks, tokenizer, defaults
        )
        driver = Driver(core, phases.make_input_queue(context, is_worker), scope)
        modality = context.wiring.modality
        inputs = InputContext(
            config, resources.cache.config, num_blocks, tokenizer, modality, features
        )
        return Engine(
            input_processor=task.make_input_processor(inputs),
            driver=driver,
            core=core,
            task=task,
            controls=Controls(
                driver,
                weights,
                context.wiring.sleep_mode,
                context.topology,
                has_connector=config.kv_transfer_config is not None,
            ),
            config=config,
            plan=context.plan,
            topology=context.topology,
            model=context.model,
            cache=resources.cache,
            tokenizer=tokenizer,
            defaults=defaults,
            modality=modality,
            cleanup=cleanup.pop_all(),
            builders=builders,
            compiled=context.wiring.variants[0].compiled,
            budget=budget,
            startup_seconds=stopwatch.laps,
            why_not_cached=resources.compiler.why_not_cached,
        )
