//! Tells the user's own code from libraries: by where it lies, and by what is installed there.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use crate::analysis::site::{ALLOCATOR_MODULES, RUNTIME_MODULES};
use crate::target::Filesystem;

const PACKAGE_FOLDERS: [&str; 5] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib64/python3",
    "/lib/pypy",
];
const SYSTEM_FOLDERS: [&str; 9] = [
    "/lib/",
    "/lib64/",
    "/usr/lib/",
    "/usr/lib64/",
    "/usr/bin/",
    "/usr/sbin/",
    "/usr/local/lib/",
    "/usr/local/cuda",
    "/nix/store/",
];
/// Sources that a compiler inlines into the user's binary.
const TOOLCHAIN_SOURCES: [&str; 6] = [
    "/usr/include/",
    "/include/c++/",
    "/lib/gcc/",
    "/rustc/",
    "/.cargo/registry/",
    "/sysdeps/",
];
/// More folders than any job imports from.
const MAX_FOLDERS: usize = 20_000;

#[derive(Clone, Default)]
pub struct OwnCode {
    /// What the user has called their own.
    pub declared: Vec<PathBuf>,
    pub filesystem: Option<Filesystem>,
    /// Where the job's Pythons are installed.
    pub interpreter_prefixes: HashSet<String>,
    /// For each folder, the files and folders in it that a distribution installed.
    installed: Arc<Mutex<HashMap<PathBuf, HashSet<String>>>>,
}

impl OwnCode {
    pub fn declaring(declared: Vec<PathBuf>) -> Self {
        Self {
            declared,
            ..Self::default()
        }
    }

    pub fn has_python(&self, file: &str) -> bool {
        match file.strip_prefix('<') {
            Some(pseudo) => pseudo.starts_with("ipython-input-"),
            None => self.is_declared(file) || !self.is_library(file),
        }
    }

    pub fn has_native(&self, module: &str, source: Option<&str>) -> bool {
        let comes_with_python = |prefix: &String| {
            module
                .strip_prefix(prefix)
                .is_some_and(|rest| rest.starts_with("/lib/") || rest.starts_with("/bin/"))
        };
        let name = module.rsplit('/').next().unwrap_or(module);
        let mut known_names = ALLOCATOR_MODULES
            .iter()
            .chain(&RUNTIME_MODULES)
            .chain(&["python", "libpython"]);
        let is_others = SYSTEM_FOLDERS
            .iter()
            .any(|folder| module.starts_with(folder))
            || self.interpreter_prefixes.iter().any(comes_with_python)
            || known_names.any(|known| name.starts_with(known))
            || self.is_library(module);
        (self.is_declared(module) || !is_others)
            && !source.is_some_and(|source| {
                TOOLCHAIN_SOURCES
                    .iter()
                    .any(|folder| source.contains(folder))
            })
    }

    fn is_declared(&self, file: &str) -> bool {
        self.declared
            .iter()
            .any(|folder| Path::new(file).starts_with(folder))
    }

    /// An editable install lists none of the project's files, so those stay the user's.
    fn is_library(&self, file: &str) -> bool {
        if PACKAGE_FOLDERS.iter().any(|folder| file.contains(folder)) {
            return true;
        }
        let Some(filesystem) = &self.filesystem else {
            return false;
        };
        let mut installed = self
            .installed
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        Path::new(file).ancestors().any(|path| {
            let Some((folder, name)) = path.parent().zip(path.file_name()) else {
                return false;
            };
            if !installed.contains_key(folder) && installed.len() < MAX_FOLDERS {
                installed.insert(
                    folder.to_owned(),
                    installed_in(filesystem, &folder.to_string_lossy()),
                );
            }
            installed
                .get(folder)
                .is_some_and(|names| names.contains(&*name.to_string_lossy()))
        })
    }
}

/// Each distribution's RECORD has a line for each of its files, which begins with its path.
fn installed_in(filesystem: &Filesystem, folder: &str) -> HashSet<String> {
    let top_names = |lines: &mut dyn Iterator<Item = String>| -> HashSet<String> {
        lines
            .filter_map(|line| Some(line.split([',', '/']).next()?.to_owned()))
            .collect()
    };
    let distributions = filesystem
        .names_in(folder)
        .unwrap_or_default()
        .into_iter()
        .filter(|name| name.ends_with(".dist-info"));
    distributions
        .filter_map(|name| filesystem.with_lines(&format!("{folder}/{name}/RECORD"), top_names))
        .flatten()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_known_by_their_place_unless_the_user_claims_them() {
        let mut own = OwnCode::declaring(vec!["/env/lib/python3.12/site-packages/ours".into()]);
        own.interpreter_prefixes.insert("/opt/conda".into());
        let files = [
            "/home/a.py",
            "<frozen runpy>",
            "/env/lib/python3.12/site-packages/ours_too/a.py",
        ];
        assert_eq!(files.map(|file| own.has_python(file)), [true, false, false]);
        assert!(own.has_python("/env/lib/python3.12/site-packages/ours/a.py"));
        assert!(
            own.has_native("/srv/app", Some("/srv/a.cc"))
                && !own.has_native("/opt/conda/lib/libz.so.1", None)
        );
        assert!(!own.has_native("/srv/app", Some("/usr/include/c++/12/vector")));
    }
}
