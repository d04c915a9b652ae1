/* What a plan knows about Examples. Its columns are the schema's wanted features. */
#ifndef TORCH_TFRECORD_BATCH_EXAMPLE_H
#define TORCH_TFRECORD_BATCH_EXAMPLE_H

#include "batch.h"
#include "schema.h"

typedef struct {
    const Schema *schema;
    /* It refuses a record that has one of the optional features as a feature list, where it would read as empty. */
    const Schema *as_lists;
} ExamplePlan;

#endif
