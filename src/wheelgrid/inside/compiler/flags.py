"""The compiler flags that wheelgrid knows, and what each reads and writes. Any other keeps a command as written.

A flag belongs in SETTING only if it opens no file and asks nothing of the machine, so that its own text, and the
preprocessed source, say all that it does to an object.
"""

from __future__ import annotations

from enum import Enum, auto


class Role(Enum):
    UNKNOWN = auto()
    SETTING = auto()
    STANDARD = auto()
    ARCHITECTURE = auto()
    LANGUAGE = auto()
    SEED = auto()
    THREADS = auto()
    # What the command makes: an object; GPU code for one architecture; no code at all.
    COMPILE = auto()
    ONE_ARCHITECTURE = auto()
    NO_CODE = auto()
    # What it reads. A search path is a folder of headers, a forced header, or a map of such paths.
    INPUT = auto()
    SEARCH_PATH = auto()
    OPTION_FILE = auto()
    HOST_COMPILER = auto()
    # What it writes.
    OUTPUT = auto()
    DEPENDENCIES = auto()
    DEPENDENCY_FILE = auto()
    DEPENDENCY_TARGET = auto()
    KEPT_FILES = auto()
    # nvcc's lists of flags for other programs.
    HOST_FLAGS = auto()
    TOOL_FLAGS = auto()


def _table(**names_by_role: str) -> dict[str, Role]:
    return {name: Role[role] for role, names in names_by_role.items() for name in names.split()}


GCC_SWITCHES = _table(
    COMPILE="-c",
    NO_CODE="-E -M -MM -fsyntax-only",
    DEPENDENCIES="-MD -MMD -MP",
    SETTING="""
        -w -pipe -pthread -ansi -pedantic -pedantic-errors -trigraphs -nostdinc -nostdinc++ -Qunused-arguments
        -O -O0 -O1 -O2 -O3 -Os -Oz -Og -Ofast
        -g -g0 -g1 -g2 -g3 -ggdb -ggdb1 -ggdb2 -ggdb3 -gdwarf -gdwarf-2 -gdwarf-3 -gdwarf-4 -gdwarf-5 -gz
        -gline-tables-only -gcolumn-info -gno-column-info
        -s -shared -static -rdynamic -pie -no-pie -static-libgcc -static-libstdc++ -Wa,--noexecstack
    """,
)
# The value is the rest of the word, or else the next word.
GCC_VALUED = _table(
    OUTPUT="-o",
    LANGUAGE="-x",
    SEARCH_PATH="-I -isystem -iquote -idirafter -include -imacros",
    DEPENDENCY_FILE="-MF",
    DEPENDENCY_TARGET="-MT -MQ",
    SETTING="-D -U -L -l -Xlinker --param",
)
# The value follows an equals sign.
GCC_ASSIGNED = _table(
    STANDARD="-std --std",
    SEED="-frandom-seed",
    SEARCH_PATH="-ffile-prefix-map -fdebug-prefix-map -fmacro-prefix-map",
    SETTING="--param --sysroot --target -stdlib",
)
# These follow -f, with or without a value.
GCC_FEATURES = _table(
    SETTING="""
        PIC pic PIE pie plt common semantic-interposition visibility visibility-inlines-hidden tls-model
        function-sections data-sections zero-initialized-in-bss merge-constants merge-all-constants
        wrapv wrapv-pointer trapv strict-overflow strict-aliasing strict-enums delete-null-pointer-checks
        signed-char unsigned-char short-enums short-wchar ms-extensions gnu89-inline builtin freestanding hosted
        exceptions non-call-exceptions rtti unwind-tables asynchronous-unwind-tables omit-frame-pointer
        threadsafe-statics sized-deallocation aligned-new permissive concepts coroutines char8_t ext-numeric-literals
        abi-version template-depth template-backtrace-limit constexpr-depth constexpr-loop-limit constexpr-ops-limit
        constexpr-steps bracket-depth lax-vector-conversions input-charset exec-charset
        stack-protector stack-protector-strong stack-protector-all stack-clash-protection cf-protection
        trivial-auto-var-init zero-call-used-regs strict-flex-arrays
        fast-math unsafe-math-optimizations finite-math-only associative-math reciprocal-math math-errno rounding-math
        trapping-math signaling-nans signed-zeros fp-contract excess-precision float-store cx-limited-range
        single-precision-constant
        inline inline-functions inline-limit unroll-loops unroll-all-loops peel-loops prefetch-loop-arrays
        expensive-optimizations optimize-sibling-calls vectorize slp-vectorize tree-vectorize tree-loop-vectorize
        tree-slp-vectorize vect-cost-model align-functions align-loops align-jumps align-labels
        openmp openmp-simd lto lto-partition fat-lto-objects use-linker-plugin use-ld
        debug-types-section var-tracking var-tracking-assignments
        diagnostics-color color-diagnostics diagnostics-show-option diagnostics-show-caret diagnostics-urls
        message-length max-errors error-limit
    """
)

NVCC_SWITCHES = _table(
    COMPILE="-c --compile -dc --device-c -dw --device-w",
    ONE_ARCHITECTURE="-ptx --ptx -cubin --cubin -optix-ir --optix-ir -ltoir --ltoir",
    NO_CODE="""
        -E --preprocess -M --generate-dependencies -MM --generate-nonsystem-dependencies -clean --clean-targets
    """,
    DEPENDENCIES="""
        -MD --generate-dependencies-with-compile -MMD --generate-nonsystem-dependencies-with-compile
        -MP --generate-dependency-targets
    """,
    KEPT_FILES="-keep --keep -save-temps --save-temps",
    SETTING="""
        -g --debug -G --device-debug -lineinfo --generate-line-info -m64 --m64 -shared --shared
        -objtemp --objdir-as-tempdir -allow-unsupported-compiler --allow-unsupported-compiler
        -forward-unknown-to-host-compiler --forward-unknown-to-host-compiler
        -forward-unknown-to-host-linker --forward-unknown-to-host-linker -forward-unknown-opts --forward-unknown-opts
        -expt-relaxed-constexpr --expt-relaxed-constexpr -extended-lambda --extended-lambda
        -expt-extended-lambda --expt-extended-lambda -noeh --no-exceptions -restrict --restrict
        -use_fast_math --use_fast_math -extra-device-vectorization --extra-device-vectorization
        -keep-device-functions --keep-device-functions -no-compress --no-compress -ewp --extensible-whole-program
        -w --disable-warnings -res-usage --resource-usage -err-no --display-error-number
        --Wreorder --Wdefault-stream-launch --Wmissing-launch-bounds --Wext-lambda-captures-this
        --Wno-deprecated-declarations --Wno-deprecated-gpu-targets
    """,
)
# The value is the next word, or follows an equals sign. After a single letter it may also be the rest of the word.
NVCC_VALUED = _table(
    OUTPUT="-o --output-file",
    LANGUAGE="-x --x",
    STANDARD="-std --std",
    SEED="-frandom-seed --frandom-seed",
    THREADS="-t --threads",
    ARCHITECTURE="-arch --gpu-architecture -code --gpu-code -gencode --generate-code",
    SEARCH_PATH="-I --include-path -isystem --system-include -include --pre-include",
    OPTION_FILE="-optf --options-file",
    HOST_COMPILER="-ccbin --compiler-bindir",
    DEPENDENCY_FILE="-MF --dependency-output",
    DEPENDENCY_TARGET="-MT --dependency-target-name",
    KEPT_FILES="-keep-dir --keep-dir",
    HOST_FLAGS="-Xcompiler --compiler-options",
    TOOL_FLAGS="-Xptxas --ptxas-options -Xfatbin --fatbin-options -Xcudafe --cudafe-options",
    SETTING="""
        -D --define-macro -U --undefine-macro -O --optimize -Ofc --Ofast-compile -dopt --dopt -m --machine
        -L --library-path -l --library -Xlinker --linker-options -Xnvlink --nvlink-options
        -cudart --cudart -cudadevrt --cudadevrt -rdc --relocatable-device-code -maxrregcount --maxrregcount
        -ftz --ftz -prec-div --prec-div -prec-sqrt --prec-sqrt -fmad --fmad -default-stream --default-stream
        -ftemplate-depth --ftemplate-depth -ftemplate-backtrace-limit --ftemplate-backtrace-limit
        -static-global-template-stub --static-global-template-stub -compress-mode --compress-mode
        -device-entity-has-hidden-visibility --device-entity-has-hidden-visibility -split-compile --split-compile
        -Werror --Werror -diag-suppress --diag-suppress -diag-warn --diag-warn -diag-error --diag-error
    """,
)
# Of ptxas, fatbinary and cudafe++, without their dashes and values.
TOOL_SETTINGS = _table(
    SETTING="""
        v verbose w disable-warnings Werror warning-as-error O0 O1 O2 O3 opt-level lineinfo generate-line-info
        warn-spills warn-on-spills warn-lmem-usage warn-on-local-memory-usage
        warn-double-usage warn-on-double-precision-use suppress-stack-size-warning
        dlcm def-load-cache dscm def-store-cache maxrregcount register-usage-level fmad
        allow-expensive-optimizations compress-all compress compress-mode
        diag_suppress diag_remark diag_warning diag_error display_error_number
    """
)
# They give the compiler further flags, programs or outputs.
UNKNOWN_VARIABLES = (
    *("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "COMPILER_PATH", "GCC_EXEC_PREFIX", "GCC_COMPARE_DEBUG"),
    *("CCC_OVERRIDE_OPTIONS", "NVVM_FLAGS", "PTXAS_FLAGS", "CUDAFE_FLAGS", "OCG_FLAGS"),
)
