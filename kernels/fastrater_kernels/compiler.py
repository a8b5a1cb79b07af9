"""A Numba compiler pipeline that optimises and emits machine code once per kernel.

Numba's default pipeline optimises and emits every function by itself, and again inside each of its direct and indirect
callers. Here a function that only compiled code calls stays unoptimised LLVM IR. A kernel links all the functions that
it reaches into one module, which LLVM then optimises once. This subclasses private Numba classes, which is why
`pyproject.toml` bounds Numba's version above.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

_ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"
_PRANGE_BODY_PREFIX = "__numba_parfor_gufunc"
_OPERATORS = frozenset(getattr(operator, name) for name in operator.__all__)
_SIGNATURES: dict[tuple[Any, ...], Any] = {}  # by function type and argument types

# Passes for constructs that kernels do not use: `with`, closures, array expressions, `literally` and Numba's inlining.
_UNUSED_PASSES = frozenset(
    {
        "WithLifting",
        "InlineClosureLikes",
        "RewriteDynamicRaises",
        "MakeFunctionToJitFunction",
        "InlineInlinables",
        "FindLiterallyCalls",
        "LiteralUnroll",
        "LiteralPropagationSubPipelinePass",
        "NopythonRewrites",
        "InlineOverloads",
    }
)


class DeferredLibrary(JITCodeLibrary):
    """A code library that postpones linking, optimisation and code generation until Python needs its entry point."""

    _is_emitted = False

    def add_llvm_module(self, module: llvm.ModuleRef) -> None:
        """Add `module` without running the function-level passes."""
        self._final_module.link_in(module)

    def finalize(self) -> None:
        """Close the library to further modules, and leave it as unoptimised IR."""
        for library in self._linking_libraries:
            self._reload_init.update(library._reload_init)
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        """Return the address of the function `name`, emitting the library first. Return 0 if it is not defined."""
        self._ensure_finalized()
        if not self._is_emitted:
            defined_names = {function.name for function in self._final_module.functions if not function.is_declaration}
            if name not in defined_names or self.name.startswith(_PRANGE_BODY_PREFIX):
                self._emit_environment()
                return 0
            self._emit(defined_names)
        return super().get_pointer_to_function(name)

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        """Return a self-contained module, for the cache or for a caller that Numba's default pipeline compiles."""
        module = super()._get_module_for_linking()
        if not self._is_emitted:
            module = module.clone()
            self._link_dependencies(module)
            _set_linkage(module, "linkonce_odr", set())
        return module

    @classmethod
    def _unserialize(cls, codegen: Any, state: Any) -> DeferredLibrary:
        """Load a cached kernel, which is already emitted. A kernel that is being compiled may call one."""
        library = super()._unserialize(codegen, state)
        library._is_emitted = True
        return library

    def _link_dependencies(self, module: llvm.ModuleRef) -> None:
        """Link each direct or indirect dependency into `module` exactly once."""
        deferred: list[DeferredLibrary] = [self]
        self_contained: list[JITCodeLibrary] = []
        for caller in deferred:  # grows during the loop
            for library in caller._linking_libraries:
                is_deferred = isinstance(library, DeferredLibrary) and not library._is_emitted
                group = deferred if is_deferred else self_contained
                if library not in group:
                    group.append(library)
        for library in deferred[1:]:
            module.link_in(library._final_module, preserve=True)
        for library in self_contained:  # last, since LLVM drops their functions unless they are already referenced
            module.link_in(library._get_module_for_linking(), preserve=True)

    def _emit(self, exported_names: set[str]) -> None:
        """Link, optimise and generate machine code. Only `exported_names` stay visible outside the module."""
        module = self._final_module
        self._link_dependencies(module)
        _set_linkage(module, "internal", exported_names)

        # Numba flattens a tuple of arrays into hundreds of arguments. Dropping the unused ones first saves time.
        cleanup = llvm.create_new_module_pass_manager()
        cleanup.add_sroa_pass()
        cleanup.add_instruction_combine_pass()
        cleanup.add_simplify_cfg_pass()
        cleanup.add_dead_arg_elimination_pass()
        cleanup.run(module, self._codegen._pass_builder())
        optimizer, pass_builder = self._codegen._module_pass_manager()
        optimizer.run(module, pass_builder)

        module.verify()
        self._is_emitted = True
        self._finalize_final_module()

    def _emit_environment(self) -> None:
        """Emit only the function's environment variable, which Numba writes to after every compilation."""
        variables = self._final_module.global_variables
        module = llvm.parse_assembly("\n".join(str(v) for v in variables if v.name.startswith(_ENVIRONMENT_PREFIX)))
        module.triple = self._final_module.triple
        self._codegen._add_module(module)


def _set_linkage(module: llvm.ModuleRef, linkage: str, excluded_names: set[str]) -> None:
    for function in module.functions:
        if not function.is_declaration and function.name not in excluded_names:
            function.linkage = linkage


class KernelCompiler(Compiler):
    """Numba's nopython pipeline, writing to deferred libraries."""

    def define_pipelines(self) -> list[Any]:
        """Return the default pipeline without the passes in `_UNUSED_PASSES`."""
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].__name__ not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        """Compile `function`. Numba's global compiler lock is held, so the overrides affect no other thread."""
        typing_context = self.state.typingctx
        with (
            _override_attribute(self.state.targetctx.codegen(), "_library_class", DeferredLibrary),
            _override_attribute(typing_context, "resolve_function_type", partial(_resolve_call, typing_context)),
        ):
            return super().compile_extra(function)


@contextmanager
def _override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    previous_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous_value)


def _resolve_call(context: Any, function_type: Any, args: Sequence[Any], kws: Any) -> Any:
    """Return the signature of a call, memoised for operators, for which Numba tries dozens of templates each time."""
    resolve = partial(type(context).resolve_function_type, context, function_type, args, kws)
    if not isinstance(function_type, types.Function) or function_type.typing_key not in _OPERATORS:
        return resolve()
    key = (function_type, *args)
    if _SIGNATURES.get(key) is None:
        _SIGNATURES[key] = resolve()
    return _SIGNATURES[key]


class InlinedDispatcher(CPUDispatcher):
    """A dispatcher that compiles once for all constant arguments, which LLVM propagates after inlining anyway."""

    def get_call_template(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
        """Resolve a call with literal types replaced by their base types."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)
