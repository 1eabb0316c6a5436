//! Checks the committed object of the kernel programs, without loading it.

use object::{Object, ObjectSection, ObjectSymbol};

#[test]
fn every_map_is_preallocated() {
    /// From the kernel's `uapi/linux/bpf.h`.
    const BPF_F_NO_PREALLOC: u32 = 1;
    let file = object::File::parse(crate::arch::PROGRAMS).unwrap();
    let section = file.section_by_name("maps").unwrap();
    let mut names = Vec::new();
    for map in file
        .symbols()
        .filter(|symbol| symbol.section_index() == Some(section.index()) && symbol.size() > 0)
    {
        let (name, definition) = (
            map.name().unwrap(),
            &section.data().unwrap()[map.address() as usize..],
        );
        let [_kind, _key_bytes, _value_bytes, entries, flags]: [u32; 5] =
            bytemuck::pod_read_unaligned(&definition[..size_of::<[u32; 5]>()]);
        assert_eq!(
            flags & BPF_F_NO_PREALLOC,
            0,
            "{name} would trip a kernel warning before Linux 6.1"
        );
        names.push((name, entries));
    }
    assert!(
        names.contains(&("WATCHED", leakwatch_common::MAX_PROCESSES)),
        "the maps were misread: {names:?}"
    );
}
