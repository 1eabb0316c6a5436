//! Where the fields of PyTorch's C++ objects lie.

/// Byte offsets in one build of PyTorch.
pub struct Layout {
    /// In a `TensorImpl`.
    pub storage: u32,
    pub autograd: u32,
    pub dimensions: u32,
    pub sizes: u32,
    pub elements: u32,
    pub dtype: u32,
    /// In a `StorageImpl`.
    pub storage_data: u32,
    pub storage_device: u32,
    pub storage_bytes: u32,
    /// In an `AutogradMeta`.
    pub name: u32,
    pub grad: u32,
    pub grad_fn: u32,
    /// In a `Node`: its distance to the furthest leaf, and the vector of its edges.
    pub node_depth: u32,
    pub node_edges: u32,
    /// Not an offset.
    pub edge_bytes: u64,
}

impl Layout {
    /// The layouts are measured on x86-64. A mutex lies before the edges, and is larger on arm64.
    pub fn edges_offset(&self) -> u32 {
        const MEASURED_MUTEX_BYTES: u32 = 40;
        self.node_edges + size_of::<libc::pthread_mutex_t>() as u32 - MEASURED_MUTEX_BYTES
    }
}
