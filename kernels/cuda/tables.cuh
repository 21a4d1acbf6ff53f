/* Kernels access the tables of kernels/args.h only through these functions, so that the emulation
 * can check each access for bounds and races. On a GPU they are plain loads and stores. */
#pragma once

#include "kernels/args.h"
#include "kernels/inline.h"

#ifndef ON_TABLE_ACCESS
#define ON_TABLE_ACCESS(entry, is_write)
#endif

template <class Entry> KERNEL_INLINE Entry read_table(const Entry &entry) {
  ON_TABLE_ACCESS(entry, false);
  return entry;
}

template <class Entry> KERNEL_INLINE void write_table(Entry &entry, Entry value) {
  ON_TABLE_ACCESS(entry, true);
  entry = value;
}

KERNEL_INLINE void record_non_finite(const kernel_tables &tables, step_and_tensor &record,
                                     uint32_t tensor) {
  atomicMax(&record, pack_step_and_tensor(read_table(tables.scalars->step), tensor));
}
