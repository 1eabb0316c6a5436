//! Function names from symbol tables; files, lines and inlined calls from DWARF.

use std::collections::HashMap;
use std::sync::Arc;

use gimli::{EndianReader, LittleEndian};
use object::{Object, ObjectSymbol, SymbolIndex, SymbolKind};

use super::binary::{Binary, Bytes};
use crate::observation::{Frame, Language};
use crate::target::Filesystem;

/// Longer names are template instances, whose start says enough.
const MAX_NAME_CHARACTERS: usize = 1024;
/// Deeper inlining is no program's.
const MAX_INLINED_FRAMES: usize = 64;

/// Builds each file's tables once.
#[derive(Default)]
pub struct Symbolizer {
    /// Where separate debug files are looked for.
    pub filesystem: Option<Filesystem>,
    /// By the address of the `Binary`, which the value keeps alive.
    tables: HashMap<usize, (Arc<Binary>, Tables)>,
}

struct Tables {
    /// The binary itself, or its separate debug file.
    source: Arc<Binary>,
    functions: Vec<Function>,
    lines: Option<addr2line::Context<EndianReader<LittleEndian, Bytes>>>,
}

struct Function {
    start: u64,
    size: u32,
    symbol: u32,
}

impl Symbolizer {
    /// Innermost first; more than one frame where calls were inlined. None is marked as the user's.
    pub fn frames(&mut self, binary: &Arc<Binary>, address: u64) -> Vec<Frame> {
        let (_, tables) = self
            .tables
            .entry(Arc::as_ptr(binary) as usize)
            .or_insert_with(|| {
                let separate = self
                    .filesystem
                    .as_ref()
                    .and_then(|filesystem| debug_file(binary, filesystem));
                (
                    binary.clone(),
                    Tables::new(separate.map_or(binary.clone(), Arc::new)),
                )
            });
        let frame = |function: Option<String>, file: Option<&str>, line| Frame {
            language: Language::Native,
            function: function
                .map(|name| demangle(&name).chars().take(MAX_NAME_CHARACTERS).collect()),
            module: Some(binary.name().to_owned()),
            user_code: false,
            offset: Some(address),
            file: file.map(|file| file.chars().take(MAX_NAME_CHARACTERS).collect()),
            line,
        };
        let mut frames = Vec::new();
        if let Some(Ok(mut inlined)) = tables
            .lines
            .as_ref()
            .map(|lines| lines.find_frames(address).skip_all_loads())
        {
            while frames.len() < MAX_INLINED_FRAMES
                && let Ok(Some(found)) = inlined.next()
            {
                let name = found
                    .function
                    .and_then(|function| Some(function.raw_name().ok()?.into_owned()));
                let (file, line) = found
                    .location
                    .map_or((None, None), |location| (location.file, location.line));
                frames.push(frame(
                    name.or_else(|| tables.function_at(address)),
                    file,
                    line,
                ));
            }
        }
        if frames.is_empty() {
            frames.push(frame(tables.function_at(address), None, None));
        }
        frames
    }
}

fn debug_file(binary: &Binary, filesystem: &Filesystem) -> Option<Binary> {
    let elf = binary
        .elf()
        .filter(|elf| elf.section_by_name(".debug_info").is_none())?;
    let build_id = elf.build_id().ok()??;
    let hex: String = build_id.iter().map(|byte| format!("{byte:02x}")).collect();
    let mut paths = vec![format!(
        "/usr/lib/debug/.build-id/{}/{}.debug",
        hex.get(..2)?,
        hex.get(2..)?
    )];
    if let (Ok(Some((link, _))), Some((folder, _))) =
        (elf.gnu_debuglink(), binary.path.rsplit_once('/'))
    {
        let link = String::from_utf8_lossy(link);
        paths.extend([
            format!("{folder}/{link}"),
            format!("{folder}/.debug/{link}"),
        ]);
    }
    let mut candidates = paths
        .iter()
        .filter_map(|path| Binary::open(filesystem.open(path)?, path));
    candidates.find(|candidate| {
        candidate
            .elf()
            .is_some_and(|elf| elf.build_id() == Ok(Some(build_id)))
    })
}

impl Tables {
    fn new(source: Arc<Binary>) -> Self {
        let mut functions = Vec::new();
        if let Some(elf) = source.elf() {
            let symbols = if elf.symbol_table().is_some() {
                elf.symbols()
            } else {
                elf.dynamic_symbols()
            };
            let defined = symbols.filter(|symbol| {
                symbol.kind() == SymbolKind::Text && symbol.size() > 0 && !symbol.is_undefined()
            });
            functions.extend(defined.map(|s| Function {
                start: s.address(),
                size: s.size() as u32,
                symbol: s.index().0 as u32,
            }));
        }
        functions.sort_unstable_by_key(|function| function.start);
        let section = |id: gimli::SectionId| -> Result<_, gimli::Error> {
            let bytes = source
                .section(id.name())
                .map(|(_, bytes)| bytes)
                .unwrap_or_default();
            Ok(EndianReader::new(bytes, LittleEndian))
        };
        let lines = gimli::Dwarf::load(section)
            .and_then(addr2line::Context::from_dwarf)
            .ok();
        Self {
            source,
            functions,
            lines,
        }
    }

    fn function_at(&self, address: u64) -> Option<String> {
        let before = &self.functions[..self
            .functions
            .partition_point(|function| function.start <= address)];
        let nearest = before.last()?.start;
        let elf = self.source.elf()?;
        let table = if elf.symbol_table().is_some() {
            elf.elf_symbol_table()
        } else {
            elf.elf_dynamic_symbol_table()
        };
        let aliases = before
            .iter()
            .rev()
            .take_while(|function| function.start == nearest);
        let names = aliases
            .filter(|function| address - function.start < function.size.into())
            .filter_map(|function| {
                table
                    .symbol_name(
                        elf.endian(),
                        table.symbol(SymbolIndex(function.symbol as usize)).ok()?,
                    )
                    .ok()
            });
        // Of `malloc` and `__libc_malloc`, people know the shorter.
        names
            .min_by_key(|name| name.len())
            .map(|name| String::from_utf8_lossy(name).into_owned())
    }
}

fn demangle(symbol: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new()
        .no_params()
        .no_return_type();
    // The compiler names the pieces that it splits off `.cold`, `.part.0` or `.isra.0`.
    let whole = symbol
        .split(['.', '@'])
        .next()
        .filter(|name| !name.is_empty())
        .unwrap_or(symbol);
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return format!("{rust:#}");
    }
    let cpp = whole.starts_with("_Z").then(|| {
        cpp_demangle::Symbol::new(whole)
            .ok()?
            .demangle_with_options(&options)
            .ok()
    });
    cpp.flatten().unwrap_or_else(|| whole.to_owned())
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_read_as_in_the_source() {
        assert_eq!(demangle("_ZN3c109alloc_cpuEm"), "c10::alloc_cpu");
        assert_eq!(demangle("_Znwm"), "operator new");
        assert_eq!(
            demangle("_ZN4core3mem4drop17h0123456789abcdefE"),
            "core::mem::drop"
        );
        assert_eq!(
            demangle("_PyEval_EvalFrameDefault.cold"),
            "_PyEval_EvalFrameDefault"
        );
        assert_eq!(demangle("f"), "f");
    }
}
