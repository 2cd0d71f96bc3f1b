from megatron.core.datasets.utils import get_blend_from_list


def get_blend_and_blend_per_split(args):
    if args.train_data_path:
        splits = (args.train_data_path, args.valid_data_path, None)
        return None, [get_blend_from_list(paths) for paths in splits]
    return get_blend_from_list(args.data_path), None
