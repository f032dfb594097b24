//! Text and YAML files, as people save them.
