"""Values to and from a payload's bytes. docs/payload-format.md specifies those bytes.

Out: `walk` checks the values, for `extra_state` too, and finds their `sources`, or whole `lists` of them.
`adoption` and `shards` place some, `packer` places the rest, and `staging` writes them. `runs` encodes the
manifest. In: `format` reads the manifest, `values` follows it, `loading` makes the tensors, and `caches`
plans `load_pages`. Both ways share `counting`, `copying`, `gpu`, the stand-ins for `large` values, and the
`registry` of types with its `plain_forms`.
"""
